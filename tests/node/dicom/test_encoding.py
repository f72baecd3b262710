import pytest
from pydicom import uid
from pynetdicom import dsutils
from pynetdicom.dimse_messages import C_STORE_RSP
from pynetdicom.dimse_primitives import C_STORE

from node.dicom.encoding import encode_file_meta, encode_store_response


@pytest.mark.parametrize(("instance", "sender"), [("1.2.3", "MR1"), ("1.2.34", "PACS")])
def test_encoders_match_pynetdicom_byte_for_byte(instance, sender):
    sop_class, syntax = uid.MRImageStorage, uid.ExplicitVRLittleEndian
    meta = dsutils.create_file_meta(sop_class_uid=sop_class, sop_instance_uid=instance, transfer_syntax=syntax)
    meta.SendingApplicationEntityTitle = sender
    expected = bytes(128) + b"DICM" + dsutils.encode_file_meta(meta)
    assert encode_file_meta(sop_class, instance, syntax, sender) == expected

    response, message = C_STORE(), C_STORE_RSP()
    response.MessageIDBeingRespondedTo, response.Status = 40000, 0xA700
    response.AffectedSOPClassUID, response.AffectedSOPInstanceUID = sop_class, instance
    message.primitive_to_message(response)
    assert encode_store_response(sop_class, instance, 40000, 0xA700) == dsutils.encode(message.command_set, True, True)
