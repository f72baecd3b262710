"""The DICOM listener: access control and negotiation of incoming associations."""

import logging
import ssl
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from pydicom import uid
from pynetdicom import NonPatientObjectPresentationContexts, _config, evt

from node.dicom.commitment import STORAGE_COMMITMENT
from node.dicom.network import CONNECTION_HANDLER, UNCOMPRESSED_SYNTAXES, VERIFICATION, create_application_entity
from node.dicom.server import ListenerServer
from node.dicom.store_scp import create_listener_handler
from node.dicom.tls import create_server_context
from node.settings.dicom import AllowedCaller, ListenerSettings
from node.storage import Storage
from pipelines.dicom.header import POSSIBLY_LOSSY_SYNTAXES
from pipelines.dicom.pixels import can_decode
from pipelines.errors import SetupError

logger = logging.getLogger(__name__)

_UNKNOWN_CALLER = (1, 1, 3)  # permanent, by the service user, calling AE title not recognised
_POLL_INTERVAL_S = 0.1


@contextmanager
def run_listener(
    settings: ListenerSettings, storage: Storage, commitment_handlers: Sequence[evt.EventHandlerType] = ()
) -> Iterator[None]:
    """Accept associations as `settings` specify, and write objects to `storage`, until the block ends.

    Storage commitment is offered only if `commitment_handlers` is not empty. Raises SetupError if a port cannot be
    bound.
    """
    entity = create_application_entity(settings.ae_title, settings.handshake_seconds, settings.idle_seconds)
    entity.supported_contexts = NonPatientObjectPresentationContexts
    entity.add_supported_context(VERIFICATION)
    if commitment_handlers:
        entity.add_supported_context(STORAGE_COMMITMENT, list(UNCOMPRESSED_SYNTAXES), scu_role=True, scp_role=True)
    entity.require_called_aet = True
    entity.maximum_associations = settings.max_associations
    handlers: list[evt.EventHandlerType] = [
        CONNECTION_HANDLER,
        (evt.EVT_REQUESTED, _reject_unknown_caller, [settings.allowed_callers]),
        (evt.EVT_REQUESTED, _sort_transfer_syntaxes),
        (evt.EVT_REQUESTED, _grant_commitment_roles),
        (evt.EVT_REJECTED, _log_rejection),
        (evt.EVT_ABORTED, _log_idle_timeout),
        create_listener_handler(storage),
        *commitment_handlers,
    ]
    tls_by_port: dict[int, ssl.SSLContext | None] = {settings.port: None}
    if settings.tls:
        tls_by_port[settings.tls.port or settings.port] = create_server_context(settings.tls)
    with ExitStack() as stack:
        # Routers retry a refused SOP class indefinitely, so all are accepted. pynetdicom has only a global flag for it.
        stack.callback(setattr, _config, "UNRESTRICTED_STORAGE_SERVICE", _config.UNRESTRICTED_STORAGE_SERVICE)
        _config.UNRESTRICTED_STORAGE_SERVICE = True
        stack.callback(entity.shutdown)
        for port, tls in tls_by_port.items():
            address = settings.host, port
            try:
                server = entity.make_server(address, evt_handlers=handlers, server_class=ListenerServer, tls=tls)
            except OSError as error:
                raise SetupError(
                    f"Cannot listen on {settings.host} port {port}: {error.strerror}. "
                    "Stop the program that uses the port, or change host or port under [listener]."
                ) from error
            entity._servers.append(server)  # as in `AE.start_server`, which has no `server_class` parameter
            threading.Thread(target=server.serve_forever, args=(_POLL_INTERVAL_S,), daemon=True).start()
        yield


def _reject_unknown_caller(event: evt.Event, callers: list[AllowedCaller]) -> None:
    assert event.assoc.requestor.primitive
    title, address = event.assoc.requestor.primitive.calling_ae_title, event.assoc.requestor.address
    title_matches = [caller for caller in callers if caller.ae_title in (None, title)]
    if callers and not any(caller.matches_address(address) for caller in title_matches):
        event.assoc.acse.send_reject(*_UNKNOWN_CALLER)
        cause = "Address not allowed" if title_matches else "Calling AE title not recognised"
        logger.warning("Rejected %r at %s: %s (allowed_callers).", title, address, cause)
        event.assoc.kill()  # waits until the rejection is sent


def _sort_transfer_syntaxes(event: evt.Event) -> None:
    """Sort the proposed syntaxes by preference. Unrestricted storage accepts the first one, even if it is lossy."""
    assert event.assoc.requestor.primitive
    for context in event.assoc.requestor.primitive.presentation_context_definition_list:
        context.transfer_syntax.sort(key=_rank_syntax)


def _rank_syntax(syntax: uid.UID) -> tuple[bool, bool, bool]:
    # Implicit VR loses the VRs of private tags, so it ranks after the other lossless syntaxes.
    return not can_decode(syntax), syntax in POSSIBLY_LOSSY_SYNTAXES, syntax == uid.ImplicitVRLittleEndian


def _grant_commitment_roles(event: evt.Event) -> None:
    """Confirm the proposed roles. With unrestricted storage, pynetdicom omits them from the A-ASSOCIATE-AC."""
    if roles := event.assoc.requestor.role_selection.get(STORAGE_COMMITMENT):
        event.assoc.acceptor.add_negotiation_item(roles)


def _log_rejection(event: evt.Event) -> None:
    caller, rejection = event.assoc.requestor, event.assoc.acceptor.primitive
    assert rejection
    logger.warning("Rejected %r at %s: %s.", caller.ae_title, caller.address, rejection.reason_str)


def _log_idle_timeout(event: evt.Event) -> None:
    caller, idle_s = event.assoc.requestor, event.assoc.network_timeout
    if event.assoc.dul.idle_timer_expired():
        logger.warning("Aborted %r at %s: idle for %g s.", caller.ae_title, caller.address, idle_s)
