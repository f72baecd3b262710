"""The HTTP client for DICOMweb. Messages never quote a request or response, which contain secrets and patient IDs."""

import logging
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

import httpx

from node.dicom import tls
from node.dicom.multipart import DICOM_JSON
from node.dicom.network import CONNECT_TIMEOUT_S
from node.settings.dicom import Peer, PeerTls
from pipelines.errors import SetupError, TryAgainError

for library in ("httpx", "httpcore"):  # at INFO they log each URL with its query string
    logging.getLogger(library).setLevel(logging.WARNING)


@contextmanager
def open_http_client(peer: Peer) -> Iterator[httpx.Client]:
    """Yield a client for `peer` that follows no redirects and ignores the environment's proxies and credentials.

    Transport errors inside the block are converted to TryAgainError.
    """
    settings = peer.tls or PeerTls()
    context, token = tls.create_client_context(settings), _read_token(peer)

    def set_server_name(request: httpx.Request) -> None:
        if settings.server_name:
            request.extensions["sni_hostname"] = settings.server_name

    try:
        with httpx.Client(
            base_url=peer.url,
            verify=context,
            auth=(peer.user, peer.password.get_secret_value()) if peer.user else None,
            headers={"Accept": DICOM_JSON} | ({"Authorization": f"Bearer {token}"} if token else {}),
            timeout=httpx.Timeout(peer.timeout_seconds, connect=min(peer.timeout_seconds, CONNECT_TIMEOUT_S)),
            proxy=peer.proxy or None,
            trust_env=False,
            event_hooks={"request": [set_server_name]},
        ) as client:
            yield client
    except (httpx.HTTPError, httpx.InvalidURL, ssl.SSLError) as error:
        if context.failure and (isinstance(context.failure, ssl.SSLError) or isinstance(error, httpx.ConnectError)):
            raise TryAgainError(tls.format_tls_error(context.failure)) from None
        if isinstance(error, httpx.ReadTimeout | httpx.WriteTimeout):
            cause = f"was silent for {peer.timeout_seconds:g} s. If it is only slow, raise timeout_seconds"
        elif isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError | httpx.InvalidURL):
            cause = "cannot be reached. Check its address, and that it is running"
        else:
            cause = "hung up. Check whether it expects https, or our certificate"
        raise TryAgainError(f"No answer from {peer.url}: it {cause}.") from None


def format_http_error(response: httpx.Response) -> str:
    """Return a message with the status of `response` and a remedy."""
    remedies = {
        HTTPStatus.UNAUTHORIZED: "Check token, or user and password.",
        HTTPStatus.FORBIDDEN: "Have its administrator grant our login that permission.",
        HTTPStatus.NOT_FOUND: "Check url, which is what comes before /studies.",
        HTTPStatus.METHOD_NOT_ALLOWED: "Check url, and that it offers this service.",
    }
    remedy = next((text for status, text in remedies.items() if status == response.status_code), "")
    if response.is_redirect:
        remedy = "Redirects are not followed, so give the final address as url."
    status_text = f"{response.status_code} {httpx.codes.get_reason_phrase(response.status_code)}".strip()
    return f"It answers HTTP {status_text}. {remedy or 'Have its administrator look at its log.'}"


def _read_token(peer: Peer) -> str:
    """Return the token of `peer`. `token_file` is read on every call, so that another program can renew it."""
    try:
        token = peer.token_file.read_text("latin-1") if peer.token_file else peer.token.get_secret_value()
    except OSError as error:
        raise SetupError(f"{peer.token_file} cannot be read: {error.strerror}. Correct token_file.") from error
    if (token or peer.token_file) and not re.fullmatch(r"[!-~]+", token.strip()):
        raise SetupError(f"The token for {peer.url} is empty, or holds spaces or characters outside ASCII. Correct it.")
    return token.strip()
