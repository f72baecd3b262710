"""Settings of the DICOM services and their peers."""

import re
from collections.abc import Callable
from ipaddress import ip_address, ip_network
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, ValidationInfo, field_validator, model_validator

from node.settings import fields
from node.settings.fields import AeTitle, Name, Network, Port, ResolvedPath, Seconds, SettingsTable, Url
from node.settings.output_kinds import DEFAULT_OUTPUT_KINDS, OutputKind

Timeout = Annotated[Seconds, Field(gt=0)]
OutputKindName = Annotated[OutputKind, fields.CASE_INSENSITIVE]
_MAX_RETRY_DELAY_S = 900


def _normalise_service_url(url: str) -> str:
    parts = urlsplit(url)
    if url and (not parts.hostname or parts.port == 0 or "@" in parts.netloc or parts.query or parts.fragment):
        raise ValueError("write it as https://host:port/dicom-web, with no password and no query in it")
    return url.rstrip("/")


def _parse_tls_flag(value: object) -> object:
    return ({} if value else None) if type(value) is bool else value


class TlsSettings(SettingsTable):
    """The certificate, key and trusted authorities of a TLS endpoint."""

    certificate: ResolvedPath | None = None
    key: ResolvedPath | None = None
    ca: ResolvedPath | None = None
    verify: bool = True

    @model_validator(mode="after")
    def _check_key_has_certificate(self) -> Self:
        if self.key and not self.certificate:
            raise ValueError("a key needs its certificate")
        return self


class PeerTls(TlsSettings):
    """The `tls` table of a peer. `server_name` is the name in its certificate, if that is not its host."""

    server_name: str = ""


class ListenerTls(TlsSettings):
    """The `[listener.tls]` table."""

    certificate: ResolvedPath
    port: Port | None = None
    """A separate port for TLS. If it is None, the listener's main port accepts only TLS."""

    @model_validator(mode="after")
    def _require_ca_to_verify(self) -> Self:
        if self.verify and not self.ca:
            raise ValueError("give ca, the certificates that callers must be signed by, or set verify = false")
        return self


class Peer(SettingsTable):
    """A remote application entity, or a DICOMweb service if `url` is set."""

    url: Annotated[Url, AfterValidator(_normalise_service_url)] = ""
    ae_title: AeTitle = ""
    host: Name = ""
    port: Port = 0
    tls: Annotated[PeerTls | None, BeforeValidator(_parse_tls_flag)] = None
    timeout_seconds: Timeout = 60
    token: SecretStr = SecretStr("")
    token_file: ResolvedPath | None = None
    user: str = ""
    password: SecretStr = SecretStr("")
    allow_http: bool = False
    proxy: Url = Field("", repr=False)

    @field_validator("ae_title", "host", "port", mode="wrap")
    @classmethod
    def _require_without_url(cls, value: Any, handler: Callable[[Any], Any], info: ValidationInfo) -> Any:
        if not value and info.data.get("url") == "":
            raise ValueError("Field required, unless there is a url")
        return handler(value) if value else value

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        credential_count = sum(map(bool, (self.token, self.token_file, self.user or self.password)))
        address = urlsplit(self.url)
        is_exposed = address.scheme == "http" and (self.proxy or not fields.is_loopback(address.hostname or ""))
        errors = {
            "give either url, or host and port": self.url and (self.host or self.port),
            "token, user, password and proxy go with url": not self.url and (credential_count or self.proxy),
            "give one of token, token_file and user": credential_count > 1,
            "tls needs a url that starts with https": self.tls and address.scheme == "http",
            "http would expose the login to the network: use https, or set allow_http = true": (
                credential_count and is_exposed and not self.allow_http
            ),
        }
        if error := next((error for error, applies in errors.items() if applies), ""):
            raise ValueError(error)
        return self


class AllowedCaller(SettingsTable):
    """An entry of `allowed_callers`. An omitted field matches any value."""

    ae_title: AeTitle | None = None
    addresses: Annotated[list[Network], Field(min_length=1)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _parse_bare_title(cls, value: Any) -> Any:
        if not value:
            raise ValueError("give an ae_title, addresses, or both")
        if isinstance(value, str) and re.fullmatch(r"(\d+\.){3}\d+(/\d+)?", value.strip()):
            raise ValueError(f'an address is written as {{ addresses = ["{value}"] }}')
        return {"ae_title": value} if isinstance(value, str) else value

    def matches_address(self, address: str) -> bool:
        """Return whether the IP `address`, which may be IPv4-mapped, is allowed."""
        parsed = ip_address(address)
        unmapped = getattr(parsed, "ipv4_mapped", None) or parsed
        return self.addresses is None or any(unmapped in ip_network(network) for network in self.addresses)


class ListenerSettings(SettingsTable):
    """The `[listener]` table."""

    ae_title: AeTitle = "GLIONODE"
    host: Name = "127.0.0.1"
    port: Port = 11112
    tls: ListenerTls | None = None
    allowed_callers: list[AllowedCaller] = []
    report_to: list[Peer] = []
    """The addresses at which callers receive their storage commitment reports."""
    default_issuers: dict[AeTitle, str] = {}
    max_associations: int = Field(64, ge=1)
    handshake_seconds: Timeout = 30
    idle_seconds: Timeout = 300
    quiet_seconds: Seconds = 30
    incomplete_seconds: Seconds = Field(default_factory=lambda data: 10 * data.get("quiet_seconds", 0))

    @model_validator(mode="after")
    def _check_callers(self) -> Self:
        if not fields.is_loopback(self.host) and not self.allowed_callers:
            raise ValueError(
                f'host "{self.host}" can be reached from other machines, so name the AE titles that may send, '
                'as in allowed_callers = ["PACS"]'
            )
        if any(peer.url for peer in self.report_to):
            raise ValueError("report_to takes an ae_title, host and port, and no url")
        return self


class Destination(Peer):
    """A `[[destinations]]` entry: a peer that receives the output kinds in `objects`."""

    name: Name
    objects: Annotated[tuple[OutputKindName, ...], Field(min_length=1)] = DEFAULT_OUTPUT_KINDS
    commitment: bool = False
    commitment_seconds: Timeout = 3600

    @model_validator(mode="after")
    def _check_commitment(self) -> Self:
        if self.commitment and self.url:
            raise ValueError("commitment needs an ae_title, host and port in place of url")
        return self


class ArchiveSettings(Peer):
    """The `[archive]` table: the peer from which priors are retrieved."""

    retrieve: Annotated[Literal["move", "get"], fields.CASE_INSENSITIVE] = "move"
    automatic: bool = True
    max_visits: int = Field(20, ge=1)
    pause_seconds: Seconds = 2
    timeout_seconds: Timeout = 300


class DeliverySettings(SettingsTable):
    """The `[delivery]` table."""

    first_retry_seconds: Timeout = 5
    give_up_days: float = Field(7, ge=0, le=365)
    scanner_quiet_seconds: Seconds = 600
    wait_for_priors_seconds: Seconds = 900

    def get_retry_delay_s(self, attempt_count: int) -> float:
        """Return the exponential backoff after `attempt_count` failed attempts."""
        return min(self.first_retry_seconds * 2.0 ** min(attempt_count - 1, 30), _MAX_RETRY_DELAY_S)
