"""TLS contexts for associations and DICOMweb, and error messages for administrators."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from node.settings.dicom import TlsSettings
from pipelines.errors import SetupError

_CAUSE_BY_REASONS = {
    ("PEER_DID_NOT_RETURN_A_CERTIFICATE",): "it showed no certificate. Give it one that is signed by our ca",
    ("CERTIFICATE_REQUIRED",): "it requires our certificate. Give certificate and key under tls",
    ("ALERT_UNKNOWN_CA", "ALERT_BAD_CERTIFICATE", "ALERT_CERTIFICATE", "ALERT_DECRYPT_ERROR"): (
        "it does not trust our certificate. Check its dates, and have its administrator trust it"
    ),
    ("UNSUPPORTED_PROTOCOL", "PROTOCOL_VERSION"): "it does not offer TLS 1.2 or later",
    ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "HTTP_REQUEST"): "it does not speak TLS. Check the port",
    ("NO_SHARED_CIPHER", "HANDSHAKE_FAILURE"): "it shares no cipher with us, or requires another certificate",
}
_NAME_MISMATCH_CODES = (62, 64)  # OpenSSL's codes for a host name and an IP address that do not match


class _FailureRecordingSocket(ssl.SSLSocket):
    """Records errors on its context. In TLS 1.3 a rejected client certificate fails only the first read or write."""

    def do_handshake(self, *args: Any) -> None:
        with self._record_failure():
            super().do_handshake(*args)

    def read(self, *args: Any) -> bytes:
        with self._record_failure():
            return super().read(*args)

    def send(self, *args: Any) -> int:
        with self._record_failure():
            return super().send(*args)

    @contextmanager
    def _record_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            assert isinstance(self.context, ClientContext)
            self.context.failure = self.context.failure or error
            raise


class ClientContext(ssl.SSLContext):
    """A client context that records its connections' first error in `failure`, because pynetdicom suppresses it."""

    sslsocket_class = _FailureRecordingSocket
    failure: OSError | None = None


def create_client_context(settings: TlsSettings) -> ClientContext:
    """Return a client context for `settings`. Without `ca`, it trusts the system's certificate authorities."""
    context = ClientContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = settings.verify
    if settings.verify and not settings.ca:
        context.load_default_certs()
    return _configure_context(context, settings)


def create_server_context(settings: TlsSettings) -> ssl.SSLContext:
    """Return a server context for `settings`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.num_tickets = 0  # a polling client mistakes a session ticket for a message, and blocks on the read
    return _configure_context(context, settings)


def format_tls_error(error: OSError) -> str:
    """Return a message with the cause of the TLS `error` and a remedy."""
    reason = str(getattr(error, "reason", None) or "")
    causes = [cause for patterns, cause in _CAUSE_BY_REASONS.items() if any(pattern in reason for pattern in patterns)]
    if isinstance(error, ssl.SSLCertVerificationError):
        remedy = "host, or set server_name" if error.verify_code in _NAME_MISMATCH_CODES else "its dates, and ca"
        cause = f"its certificate is not trusted ({error.verify_message.rstrip('.')}). Check {remedy} under tls"
    elif causes:
        cause = causes[0]
    elif isinstance(error, TimeoutError):
        cause = "it did not answer in time. Check that it speaks TLS on this port"
    elif reason and "EOF" not in reason:
        cause = reason.lower().replace("_", " ")
    else:
        cause = "it hung up. Check that it speaks TLS on this port, and that it trusts our certificate"
    return f"TLS failed: {cause}."


def _configure_context[Context: ssl.SSLContext](context: Context, settings: TlsSettings) -> Context:
    def refuse_passphrase() -> NoReturn:  # OpenSSL would otherwise prompt on the terminal
        raise SetupError(f"The key in {settings.key or settings.certificate} is encrypted. Remove its passphrase.")

    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.verify_mode = ssl.CERT_REQUIRED if settings.verify else ssl.CERT_NONE
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # so that `ca` can be the peer's own certificate
    for path in filter(None, (settings.certificate, settings.key, settings.ca)):
        try:
            is_pem = b"-----BEGIN " in path.read_bytes()
        except OSError as error:
            raise SetupError(f"{path} cannot be read: {error.strerror}. Correct it under tls.") from error
        if not is_pem:
            raise SetupError(f"{path} is not in PEM format. Convert it with openssl.")
    try:
        if settings.ca:
            context.load_verify_locations(settings.ca)
    except ssl.SSLError as error:
        raise SetupError(f"{settings.ca} holds no certificate. Correct ca under tls.") from error
    try:
        if settings.certificate:
            context.load_cert_chain(settings.certificate, settings.key, refuse_passphrase)
    except ssl.SSLError as error:
        reason = (error.reason or "no certificate or no key").lower().replace("_", " ")
        raise SetupError(
            f"{settings.certificate} and its key cannot be used: {reason}. Correct certificate and key under tls."
        ) from error
    return context
