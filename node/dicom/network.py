"""Configuration and helpers for incoming and outgoing associations."""

import logging
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from pydicom import uid
from pynetdicom import AE, _config, build_context, evt
from pynetdicom.association import Association
from pynetdicom.pdu_primitives import P_DATA, SCP_SCU_RoleSelectionNegotiation
from pynetdicom.presentation import PresentationContext

from node.dicom import tls
from node.settings.dicom import Peer
from pipelines.errors import TryAgainError
from pipelines.provenance import SOFTWARE, SOFTWARE_VERSION

logger = logging.getLogger(__name__)

_config.LOG_HANDLER_LEVEL = "none"  # pynetdicom's default handlers format every message, including patient identifiers

VERIFICATION = uid.UID("1.2.840.10008.1.1")
UNCOMPRESSED_SYNTAXES = (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian)
MAX_PDU_BYTES = 2**20
MAX_BUFFERED_BYTES = 2**26
"""The size limit for data that is buffered in memory: a PDU above MAX_PDU_BYTES, or a message other than C-STORE."""
CONNECT_TIMEOUT_S, _NEGOTIATION_TIMEOUT_S = 10, 30


def create_application_entity(ae_title: str, handshake_timeout_s: float, idle_timeout_s: float) -> AE:
    """Return an AE named `ae_title`, with the given timeouts for negotiation and for established associations."""
    entity = AE(ae_title)
    entity.implementation_version_name = f"{SOFTWARE} {SOFTWARE_VERSION}"[:16]
    entity.maximum_pdu_size = MAX_PDU_BYTES
    entity.connection_timeout, entity.acse_timeout = min(handshake_timeout_s, CONNECT_TIMEOUT_S), handshake_timeout_s
    entity.dimse_timeout = entity.network_timeout = idle_timeout_s
    return entity


def build_uncompressed_context(sop_class: uid.UID) -> PresentationContext:
    """Return a presentation context for `sop_class` with UNCOMPRESSED_SYNTAXES."""
    return build_context(sop_class, list(UNCOMPRESSED_SYNTAXES))


def _prepare_connection(event: evt.Event) -> None:
    """Add socket timeouts and a send lock to a new connection.

    pynetdicom's timeouts cannot interrupt a read or write, and it lets two threads interleave their messages.
    """
    association, transport = event.assoc, event.assoc.dul.socket
    assert transport
    assert transport.socket
    # Otherwise each small message waits about 40 ms for the peer's delayed acknowledgement.
    transport.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    transport.socket.settimeout(association.network_timeout)
    transport.recv = partial(_receive_with_timeout, association, transport.socket)  # type: ignore[method-assign]
    send_lock, send, get = threading.Lock(), association.dimse.send_msg, association.dimse.get_msg

    def send_atomically(message: Any, context_id: int) -> None:
        """Send `message`, a DIMSE primitive or an encoded P-DATA, while holding the lock."""
        with send_lock:
            association.dul.send_pdu(message) if isinstance(message, P_DATA) else send(message, context_id)

    def get_unless_awaited(block: bool = False) -> Any:
        """Stop the reactor, the only non-blocking caller, from consuming a response that another thread awaits."""
        return get(block) if block or association._reactor_checkpoint.is_set() else (None, None)

    association.dimse.send_msg = send_atomically  # type: ignore[method-assign,assignment]
    association.dimse.get_msg = get_unless_awaited  # type: ignore[method-assign]


def _receive_with_timeout(association: Association, connection: socket.socket, size: int) -> bytearray:
    if size > MAX_BUFFERED_BYTES:
        address = association.remote["address"]
        logger.error("Aborted %s: a PDU has %d bytes, and the negotiated limit is %d.", address, size, MAX_PDU_BYTES)
        raise ConnectionAbortedError
    timeout_s = (association.network_timeout if association.is_established else association.acse_timeout) or 0
    received, deadline = bytearray(), time.monotonic() + timeout_s
    try:
        while len(received) < size:
            if (remaining_s := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            connection.settimeout(remaining_s)
            if not (block := connection.recv(min(size - len(received), 2**18))):
                break
            received += block
    except TimeoutError:
        logger.warning("Disconnected %s: a PDU was incomplete after %g s.", association.remote["address"], timeout_s)
        raise
    connection.settimeout(association.network_timeout)
    return received


CONNECTION_HANDLER: evt.EventHandlerType = (evt.EVT_CONN_OPEN, _prepare_connection)


@contextmanager
def open_association(
    peer: Peer,
    calling_ae_title: str,
    contexts: list[PresentationContext],
    roles: Sequence[SCP_SCU_RoleSelectionNegotiation] = (),
    handlers: Sequence[evt.EventHandlerType] = (),
) -> Iterator[Association]:
    """Yield an association with `peer` that proposes `contexts` and `roles`, and release it afterwards.

    If the peer rejects every context, the association is yielded but not established. Any other failure raises
    TryAgainError.
    """
    handshake_timeout_s = min(peer.timeout_seconds, _NEGOTIATION_TIMEOUT_S)
    entity = create_application_entity(calling_ae_title, handshake_timeout_s, peer.timeout_seconds)
    tls_args = (tls.create_client_context(peer.tls), peer.tls.server_name or peer.host) if peer.tls else None
    try:
        association = entity.associate(
            *(peer.host, peer.port, contexts, peer.ae_title, MAX_PDU_BYTES),
            ext_neg=list(roles),
            tls_args=tls_args,
            evt_handlers=[CONNECTION_HANDLER, *handlers],
        )
    except (OSError, UnicodeError) as error:
        raise TryAgainError(f"The host {peer.host} is unknown. Check its name.") from error
    if association.is_rejected:
        assert association.acceptor.primitive
        if association.acceptor.primitive.result == 2:  # transient
            raise TryAgainError(f"It rejects us for now: {association.acceptor.primitive.reason_str}.")
        raise TryAgainError(f"It rejects us. Check its AE title, and have its administrator allow {calling_ae_title}.")
    if not association.is_established and not association.rejected_contexts:
        if tls_args and tls_args[0].failure:
            raise TryAgainError(tls.format_tls_error(tls_args[0].failure))
        remedy = "that it trusts our certificate" if tls_args else "whether it expects TLS"
        raise TryAgainError(f"No answer from {peer.host} port {peer.port}. Check that it is running, and {remedy}.")
    try:
        yield association
    finally:
        association.release()


def is_class_rejected(association: Association, sop_class: uid.UID) -> bool:
    """Return whether the peer of `association` rejected a presentation context for `sop_class`."""
    return any(context.abstract_syntax == sop_class for context in association.rejected_contexts)


def send_echo(association: Association, peer: Peer) -> str:
    """Send C-ECHO to `peer` on `association` and describe the result. A peer that does not offer it is no error."""
    if is_class_rejected(association, VERIFICATION):
        return "It does not offer C-ECHO."
    if (status := association.send_c_echo().get("Status")) != 0:
        raise TryAgainError(
            format_no_response(peer) if status is None else f"It answers C-ECHO with status 0x{status:04X}."
        )
    return f"It answers C-ECHO{' over TLS' if peer.tls else ''}."


def format_no_response(peer: Peer) -> str:
    """Return the error message for a `peer` that disconnected or timed out."""
    return (
        f"No answer from {peer.host} port {peer.port}: it hung up, or was silent for {peer.timeout_seconds:g} s. "
        "If it is only slow, raise timeout_seconds."
    )
