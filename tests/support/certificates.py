"""Test certificates, generated with the openssl program."""

from dataclasses import dataclass
from pathlib import Path

from tests.support.environment import find_debian_program, run_program


@dataclass(frozen=True)
class Certificates:
    """`node` and `pacs` are signed by `ca`, and `stranger` is self-signed. Each is for 127.0.0.1 and NAME.test."""

    directory: Path

    def generate_all(self):
        """Write all certificates and keys to `directory`, and return `self`."""
        for name in ("ca", "node", "pacs", "stranger"):
            options = ["-subj", f"/CN={name}", "-addext", f"subjectAltName=IP:127.0.0.1,DNS:{name}.test"]
            if name in ("node", "pacs"):
                options += ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
            self.run_openssl("req", "-x509", "-nodes", "-keyout", f"{name}.key", "-out", f"{name}.crt", *options)
        return self

    def run_openssl(self, *arguments):
        """Run openssl with `arguments` in `directory`, and assert that it succeeds."""
        process = run_program(find_debian_program("openssl"), *arguments, cwd=self.directory)
        assert process.returncode == 0, process.stderr

    def get_tls_table(self, name, ca="ca"):
        """Return a `tls` table that trusts `ca` and presents the certificate `name`, or none if `name` is empty."""
        identity = (
            {"certificate": f"{self.directory}/{name}.crt", "key": f"{self.directory}/{name}.key"} if name else {}
        )
        return identity | {"ca": f"{self.directory}/{ca}.crt"}

    def format_toml(self, name):
        """Return the `tls` table for `name` as a line of TOML."""
        return "tls = { " + ", ".join(f'{key} = "{value}"' for key, value in self.get_tls_table(name).items()) + " }"

    def get_dcmtk_options(self, name):
        """Return DCMTK's command-line options for TLS with the certificate `name`."""
        files = self.get_tls_table(name)
        return "+tls", files["key"], files["certificate"], "+cf", files["ca"]
