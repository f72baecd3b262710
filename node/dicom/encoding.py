"""Encoders for the file meta group and the C-STORE response, which are written for every received object.

With pydicom they take longer than the rest of a C-STORE. A test compares their bytes with the libraries' output.
"""

import struct

from pynetdicom import PYNETDICOM_IMPLEMENTATION_UID, PYNETDICOM_IMPLEMENTATION_VERSION

_STORE_RESPONSE, _NO_DATA_SET = 0x8001, 0x0101
_META_VERSION = struct.pack("<HH2s2xL2s", 2, 0x0001, b"OB", 2, b"\0\1")


def encode_file_meta(sop_class_uid: str, sop_instance_uid: str, transfer_syntax_uid: str, sender: str) -> bytes:
    """Return the preamble, prefix and file meta group for the given UIDs, with `sender` as the sending AE title."""
    uids = {0x02: sop_class_uid, 0x03: sop_instance_uid, 0x10: transfer_syntax_uid, 0x12: PYNETDICOM_IMPLEMENTATION_UID}
    group = _META_VERSION
    group += b"".join(_pack_explicit(element, b"UI", _pad_to_even(uid, b"\0")) for element, uid in uids.items())
    group += _pack_explicit(0x13, b"SH", _pad_to_even(PYNETDICOM_IMPLEMENTATION_VERSION, b" "))
    group += _pack_explicit(0x17, b"AE", _pad_to_even(sender, b" "))
    return bytes(128) + b"DICM" + _pack_explicit(0, b"UL", struct.pack("<L", len(group))) + group


def encode_store_response(sop_class_uid: str, sop_instance_uid: str, message_id: int, status: int) -> bytes:
    """Return the command set of a C-STORE response with `status` to the request `message_id`."""
    us_values = {0x0100: _STORE_RESPONSE, 0x0120: message_id, 0x0800: _NO_DATA_SET, 0x0900: status}
    group = _pack_implicit(0x0002, _pad_to_even(sop_class_uid, b"\0"))
    group += b"".join(_pack_implicit(element, struct.pack("<H", value)) for element, value in us_values.items())
    group += _pack_implicit(0x1000, _pad_to_even(sop_instance_uid, b"\0"))
    return _pack_implicit(0, struct.pack("<L", len(group))) + group


def _pad_to_even(text: str, padding: bytes) -> bytes:
    value = text.encode("latin-1", "replace")
    return value + padding * (len(value) % 2)


def _pack_explicit(element: int, vr: bytes, value: bytes) -> bytes:
    return struct.pack("<HH2sH", 2, element, vr, len(value)) + value


def _pack_implicit(element: int, value: bytes) -> bytes:
    return struct.pack("<HHL", 0, element, len(value)) + value
