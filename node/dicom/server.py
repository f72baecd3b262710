"""The listener's socket server. A connection counts towards `max_associations` only after its first byte."""

import logging
import socket
import ssl
from typing import Any

from pynetdicom.transport import ThreadedAssociationServer

from node.dicom.tls import format_tls_error

logger = logging.getLogger(__name__)

_ASSOCIATE_REQUEST, _TLS_HANDSHAKE = b"\x01", b"\x16"


class ListenerServer(ThreadedAssociationServer):
    """Performs the TLS handshake in the connection's thread.

    pynetdicom's server does so in the accepting thread, where one stalled caller blocks all others.
    """

    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, *args: Any, tls: ssl.SSLContext | None, **kwargs: Any) -> None:
        self._tls = tls
        super().__init__(*args, **kwargs)

    def finish_request(self, request: Any, client_address: Any) -> None:
        """Start an association on the socket `request` if its handshake succeeds, and otherwise close it."""
        if connection := self._open_connection(request, client_address[0]):
            super().finish_request(connection, client_address)
        else:
            request.close()

    def _open_connection(self, connection: socket.socket, address: str) -> socket.socket | None:
        connection.settimeout(self.ae.acse_timeout)
        try:
            first_byte = connection.recv(1, socket.MSG_PEEK)
            if first_byte == (_TLS_HANDSHAKE if self._tls else _ASSOCIATE_REQUEST):
                return self._tls.wrap_socket(connection, server_side=True) if self._tls else connection
        except TimeoutError:
            problem = f"It did not finish its handshake in {self.ae.acse_timeout:g} s."
        except OSError as error:
            problem = format_tls_error(error) if isinstance(error, ssl.SSLError) else ""
        else:
            problem = {
                b"": "",  # a port check by a monitoring system
                _ASSOCIATE_REQUEST: "It does not use TLS, which this port needs.",
                _TLS_HANDSHAKE: "It uses TLS, which this port does not.",
            }.get(first_byte, "It does not speak DICOM.")
        if problem:
            logger.warning("Rejected %s. %s", address, problem)
        return None
