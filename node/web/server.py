"""The web server, which runs in a thread of the node."""

import logging
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from node.settings import WebSettings
from node.site import Site
from node.web.app import create_app
from pipelines.errors import SetupError

logger = logging.getLogger(__name__)


def get_base_url(web: WebSettings) -> str:
    """Return the URL at which a browser reaches the web app configured by `web`."""
    host = socket.gethostname() if web.host in ("0.0.0.0", "::") else web.host  # browsers cannot open these
    return f"http{'s' if web.certificate else ''}://{f'[{host}]' if ':' in host else host}:{web.port}"


@contextmanager
def run_web_server(site: Site) -> Iterator[None]:
    """Serve the web app of `site`, if it is enabled, for the duration of the context."""
    web = site.settings.web
    if not web.enabled or (server_socket := _bind_socket(web)) is None:
        yield
        return
    config = uvicorn.Config(
        create_app(site),
        log_config=None,
        access_log=False,  # a URL can contain a search for a patient
        server_header=False,
        proxy_headers=bool(web.proxies),
        forwarded_allow_ips=web.proxies,
        ssl_certfile=web.certificate,
        ssl_keyfile=web.key,
        timeout_graceful_shutdown=2,
    )
    with server_socket:
        try:
            config.load()
        except (OSError, ssl.SSLError) as error:
            raise SetupError(f"The certificate and key under [web] cannot be used: {error}. Give PEM files.") from error
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([server_socket],), daemon=True)
        thread.start()
        logger.info("The web app is at %s.", get_base_url(web))
        try:
            yield
        finally:
            server.should_exit = True
            thread.join(5)


def _bind_socket(web: WebSettings) -> socket.socket | None:
    """Return the listening socket. If the widely used default port is taken, return None so that the node starts."""
    family = socket.AF_INET6 if ":" in web.host else socket.AF_INET
    try:
        server_socket = socket.create_server((web.host, web.port), family=family)
    except OSError as error:
        message = f"Cannot serve the web app on {web.host} port {web.port}: {error.strerror}. Change them under [web]."
        if (web.host, web.port) != (WebSettings().host, WebSettings().port):
            raise SetupError(message) from error
        logger.warning(message)
        return None
    server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # avoids 40 ms per keep-alive response
    return server_socket
