"""C-FIND, C-MOVE and C-GET client for the archive that holds the priors."""

from collections.abc import Iterator
from dataclasses import dataclass

from pydicom import Dataset, uid
from pynetdicom import StoragePresentationContexts, build_context, build_role
from pynetdicom.association import Association
from pynetdicom.status import code_to_category

from node.dicom.network import VERIFICATION, format_no_response, is_class_rejected, open_association, send_echo
from node.dicom.store_scp import create_c_get_handlers
from node.settings.dicom import ArchiveSettings
from node.storage import Storage
from pipelines.dicom.datasets import create_dataset
from pipelines.dicom.header import MR_CLASSES
from pipelines.errors import TryAgainError

STUDY_ROOT_FIND = uid.UID("1.2.840.10008.5.1.4.1.2.2.1")
STUDY_ROOT_MOVE = uid.UID("1.2.840.10008.5.1.4.1.2.2.2")
STUDY_ROOT_GET = uid.UID("1.2.840.10008.5.1.4.1.2.2.3")
C_GET_SYNTAXES = (
    *(uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.JPEGLosslessSV1),
    *(uid.JPEGLSLossless, uid.JPEG2000Lossless, uid.RLELossless),
)
_UNKNOWN_DESTINATION = 0xA801
_OPERATIONS = {
    STUDY_ROOT_FIND: "query it (Study Root C-FIND)",
    STUDY_ROOT_MOVE: "retrieve (Study Root C-MOVE)",
    STUDY_ROOT_GET: "retrieve (Study Root C-GET)",
}
MAX_MATCHES, _MAX_CONTEXTS = 5000, 128
TOO_MANY_MATCHES = f"It returns over {MAX_MATCHES} matches. Have its administrator check its matching."
PROBE_QUERY = {"PatientID": "GLIONODE-PROBE", "StudyInstanceUID": ""}

type _Responses = Iterator[tuple[Dataset, Dataset | None]]


class StudyRetrievalError(TryAgainError):
    """The archive is available, but the retrieval of one study failed."""


@dataclass(frozen=True)
class DicomArchive:
    """A Study Root query/retrieve SCU. C-MOVE delivers to the listener at `local_port`, C-GET directly to `storage`."""

    settings: ArchiveSettings
    local_ae_title: str
    local_port: int
    storage: Storage

    def find_matches(self, level: str, keys: dict[str, str]) -> list[Dataset]:
        """Return the C-FIND matches for `keys` at `level`. A key with an empty value is a return key."""
        query = create_dataset({"QueryRetrieveLevel": level, **keys})
        if not "".join(keys.values()).isascii():
            query.SpecificCharacterSet = "ISO_IR 192"
        with open_association(self.settings, self.local_ae_title, [build_context(STUDY_ROOT_FIND)]) as association:
            self._require_service(association, STUDY_ROOT_FIND)
            matches = []
            for status, identifier in self._check_responses(association.send_c_find(query, STUDY_ROOT_FIND)):
                if code_to_category(status.Status) == "Failure":
                    raise TryAgainError(
                        f"It refuses queries with status 0x{status.Status:04X}. "
                        f"Have its administrator allow {self.local_ae_title} to query by patient ID."
                    )
                matches += [identifier] if identifier else []
                if len(matches) > MAX_MATCHES:
                    association.abort()
                    raise TryAgainError(TOO_MANY_MATCHES)
        return matches

    def retrieve_study(self, study_instance_uid: str) -> int:
        """Retrieve the study `study_instance_uid` into the inbox, and return the number of failed sub-operations."""
        query = create_dataset({"QueryRetrieveLevel": "STUDY", "StudyInstanceUID": study_instance_uid})
        status = self._send_move(query) if self.settings.retrieve == "move" else self._send_get(query)
        move_remedy = (
            f"Have its administrator add {self.local_ae_title}, with this machine's address and port "
            f'{self.local_port}, as a move destination, or set retrieve = "get" under [archive].'
        )
        if status.Status == _UNKNOWN_DESTINATION:
            raise TryAgainError(f"It does not know where to send images. {move_remedy}")
        category = code_to_category(status.Status)
        if category != "Success" and not (category == "Warning" and status.get("NumberOfCompletedSuboperations")):
            remedy = move_remedy if self.settings.retrieve == "move" else "Have its administrator look at its log."
            raise StudyRetrievalError(f"It failed to send a study (status 0x{status.Status:04X}). {remedy}")
        return int(status.get("NumberOfFailedSuboperations") or 0)

    def probe_services(self) -> str:
        """Check C-ECHO, C-FIND and the retrieve service. Return a description, or raise TryAgainError."""
        service = STUDY_ROOT_MOVE if self.settings.retrieve == "move" else STUDY_ROOT_GET
        contexts = [build_context(sop_class) for sop_class in (VERIFICATION, service)]
        with open_association(self.settings, self.local_ae_title, contexts) as association:
            self._require_service(association, service)
            echo_result = send_echo(association, self.settings)
        self.find_matches("STUDY", PROBE_QUERY)
        return f"{echo_result} It answers C-FIND, and offers C-{self.settings.retrieve.upper()}."

    def _send_move(self, query: Dataset) -> Dataset:
        with open_association(self.settings, self.local_ae_title, [build_context(STUDY_ROOT_MOVE)]) as association:
            self._require_service(association, STUDY_ROOT_MOVE)
            responses = association.send_c_move(query, self.local_ae_title, STUDY_ROOT_MOVE)
            return list(self._check_responses(responses))[-1][0]

    def _send_get(self, query: Dataset) -> Dataset:
        """Return the final C-GET status. A context has one accepted syntax, so MR gets a context per syntax."""
        contexts = [build_context(STUDY_ROOT_GET)]
        contexts += [build_context(sop_class, syntax) for sop_class in MR_CLASSES for syntax in C_GET_SYNTAXES]
        contexts += [context for context in StoragePresentationContexts if context.abstract_syntax not in MR_CLASSES]
        contexts = contexts[:_MAX_CONTEXTS]
        storage_classes = {str(context.abstract_syntax) for context in contexts[1:]}
        roles = [build_role(sop_class, scp_role=True) for sop_class in storage_classes]
        handlers = create_c_get_handlers(self.storage)
        with open_association(self.settings, self.local_ae_title, contexts, roles, handlers) as association:
            self._require_service(association, STUDY_ROOT_GET)
            return list(self._check_responses(association.send_c_get(query, STUDY_ROOT_GET)))[-1][0]

    def _require_service(self, association: Association, service: uid.UID) -> None:
        if is_class_rejected(association, service):
            raise TryAgainError(
                f"It does not let us {_OPERATIONS[service]}. Have its administrator allow {self.local_ae_title} that."
            )
        if not association.is_established:
            raise TryAgainError(format_no_response(self.settings))

    def _check_responses(self, responses: _Responses) -> _Responses:
        for status, identifier in responses:
            if "Status" not in status:
                raise TryAgainError(
                    f"It hung up, or was silent for {self.settings.timeout_seconds:g} s. Have its administrator allow "
                    f"{self.local_ae_title} to query and retrieve. "
                    "If it is only slow, raise timeout_seconds under [archive]."
                )
            yield status, identifier
