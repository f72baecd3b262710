"""The C-STORE SCP. Objects are streamed to disk undecoded, so that no content can stall or abort a sender.

pynetdicom passes each request from the reader thread to the association thread and back, and both poll every
millisecond. That takes longer than storing, so here the reader thread also responds, and blocks on its socket.
"""

import logging
import select
from contextlib import suppress
from io import BytesIO
from typing import Any

from pynetdicom import evt
from pynetdicom.association import Association
from pynetdicom.dimse_messages import C_STORE_RQ, DIMSEMessage
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.pdu_primitives import P_DATA

from node.dicom.encoding import encode_file_meta, encode_store_response
from node.dicom.inbox import ObjectWriter, StoreStatus
from node.dicom.network import MAX_BUFFERED_BYTES
from node.storage import Storage

logger = logging.getLogger(__name__)

_POLL_INTERVAL_S, _LAST_COMMAND_FRAGMENT = 0.001, b"\x03"


class _DataSetStream(BytesIO):
    """Replaces a message's data set buffer. It streams a C-STORE request to disk, and buffers any other message.

    pynetdicom's STORE_RECV_CHUNKED_DATASET is global, writes to the system's temporary directory, and leaves the file
    behind after an abort.
    """

    def __init__(self, association: Association, storage: Storage) -> None:
        super().__init__()
        self._association, self._storage = association, storage
        self._writer: ObjectWriter | None = None
        self.status = StoreStatus.UNREADABLE

    def write(self, data: Any) -> int:
        self._writer = self._writer or self._create_writer()
        if self._writer is None:
            return super().write(data)
        self._writer.write(data)
        return len(data)

    def commit(self) -> None:
        if self._writer:
            self.status = self._writer.commit()

    def discard(self) -> None:
        if self._writer:
            self._writer.discard()

    def _create_writer(self) -> ObjectWriter | None:
        message, contexts = self._association.dimse.message, self._association._accepted_cx
        if not isinstance(message, C_STORE_RQ) or message.context_id not in contexts or self.tell():
            return None
        uids = [str(message.command_set.get(f"AffectedSOP{kind}UID")) for kind in ("Class", "Instance")]
        syntax, sender = contexts[message.context_id].transfer_syntax[0], self._association.remote["ae_title"]
        return ObjectWriter(self._storage, encode_file_meta(uids[0], uids[1], syntax, sender), sender)


def create_listener_handler(storage: Storage) -> evt.EventHandlerType:
    """Return the listener's event handler, which writes C-STORE requests to `storage`."""
    return evt.EVT_CONN_OPEN, _respond_in_reader_thread, [storage]


def create_c_get_handlers(storage: Storage) -> list[evt.EventHandlerType]:
    """Return the event handlers that write the sub-operations of a C-GET to `storage`.

    The requesting thread responds, because its DIMSE timeout must restart with each object.
    """
    return [(evt.EVT_CONN_OPEN, _stream_data_sets, [storage]), (evt.EVT_C_STORE, _get_stored_status)]


def _stream_data_sets(event: evt.Event, storage: Storage) -> None:
    """Commit each valid C-STORE request to the inbox before it is queued. Other messages leave no file."""
    association, dimse = event.assoc, event.assoc.dimse
    receive_primitive, enqueue = dimse.receive_primitive, dimse.msg_queue.put
    stream = _DataSetStream(association, storage)

    def receive_streaming(primitive: P_DATA) -> None:
        nonlocal stream
        if association._sent_abort:
            return
        if dimse.message is None:
            dimse.message = DIMSEMessage()
            dimse.message.data_set = stream = _DataSetStream(association, storage)
        try:
            receive_primitive(primitive)
        except Exception:  # a malformed fragment ends the reader thread without EVT_CONN_CLOSE
            stream.discard()
            raise
        if dimse.message is None:
            stream.discard()
        elif stream.tell() + dimse.message.encoded_command_set.tell() > MAX_BUFFERED_BYTES:
            peer = association.remote["ae_title"]
            logger.error("Aborted %r: a message other than C-STORE exceeds %d bytes.", peer, MAX_BUFFERED_BYTES)
            association.abort(block=False)

    def commit_and_enqueue(item: Any) -> None:
        if _is_store_request(association, *item):
            stream.commit()
        enqueue(item)

    dimse.receive_primitive = receive_streaming  # type: ignore[method-assign]
    dimse.msg_queue.put = commit_and_enqueue  # type: ignore[method-assign,assignment]
    association.bind(evt.EVT_CONN_CLOSE, lambda _: stream.discard())


def _respond_in_reader_thread(event: evt.Event, storage: Storage) -> None:
    association, dul = event.assoc, event.assoc.dul
    enqueue, poll_transport = association.dimse.msg_queue.put, dul._is_transport_event

    def respond_or_enqueue(item: Any) -> None:
        context_id, request = item
        if _is_store_request(association, context_id, request):
            association.dimse.send_msg(_encode_response(context_id, request), context_id)  # type: ignore[arg-type]
            dul._idle_timer.restart()
        else:
            enqueue(item)

    def wait_and_poll_transport() -> bool:
        dul._run_loop_delay = _POLL_INTERVAL_S
        if association.is_established and dul.socket and dul.socket.socket and dul.event_queue.empty():
            with suppress(OSError, ValueError):  # the socket was closed concurrently, which `poll_transport` handles
                select.select([dul.socket.socket], [], [], _POLL_INTERVAL_S)
                dul._run_loop_delay = 0
        return poll_transport()

    association.dimse.msg_queue.put = respond_or_enqueue  # type: ignore[method-assign,assignment]
    dul._is_transport_event = wait_and_poll_transport  # type: ignore[method-assign]
    _stream_data_sets(event, storage)


def _is_store_request(association: Association, context_id: int | None, request: object) -> bool:
    return isinstance(request, C_STORE) and request.is_valid_request and context_id in association._accepted_cx


def _get_stored_status(event: evt.Event) -> int:
    assert isinstance(event.request, C_STORE)
    assert isinstance(event.request.DataSet, _DataSetStream)
    return event.request.DataSet.status


def _encode_response(context_id: int, request: C_STORE) -> P_DATA:
    assert isinstance(request.DataSet, _DataSetStream)
    uids = str(request.AffectedSOPClassUID), str(request.AffectedSOPInstanceUID)
    response, message = encode_store_response(*uids, request.MessageID or 0, request.DataSet.status), P_DATA()
    message.presentation_data_value_list.append((context_id, _LAST_COMMAND_FRAGMENT + response))
    return message
