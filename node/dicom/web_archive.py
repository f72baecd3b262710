"""QIDO-RS and WADO-RS client for the archive that holds the priors."""

from dataclasses import dataclass
from urllib.parse import quote, urlencode

import httpx
from pydicom import Dataset

from node.dicom.archive import MAX_MATCHES, PROBE_QUERY, TOO_MANY_MATCHES, StudyRetrievalError
from node.dicom.http import format_http_error, open_http_client
from node.dicom.inbox import StoreStatus
from node.dicom.multipart import MULTIPART_DICOM, MultipartReceiver
from node.settings.dicom import ArchiveSettings
from node.storage import Storage
from pipelines.errors import TryAgainError, UnusableInputError


@dataclass(frozen=True)
class WebArchive:
    """A DICOMweb archive client that retrieves studies into the inbox of `storage`."""

    settings: ArchiveSettings
    storage: Storage

    def find_matches(self, level: str, keys: dict[str, str]) -> list[Dataset]:
        """Return the QIDO-RS matches for `keys` at `level`. A key with an empty value is a return key.

        Many services truncate the list silently, so pages are requested until one has no new match.
        """
        matching_keys = {keyword: value for keyword, value in keys.items() if value}
        path = "studies" if level == "STUDY" else f"{_get_study_path(matching_keys.pop('StudyInstanceUID'))}/series"
        query, uid_keyword = matching_keys | {"includefield": list(keys)}, f"{level.title()}InstanceUID"
        matches: dict[str, Dataset] = {}
        offset = 0
        with open_http_client(self.settings) as client:
            while offset <= MAX_MATCHES:
                # Percent-encoding is minimal, because some services do not decode it.
                encoded = urlencode(query | ({"offset": str(offset)} if offset else {}), True, "/:@", quote_via=quote)
                page = _parse_matches(client.get(f"{path}?{encoded}"))
                page_by_uid = {str(match.get(uid_keyword)): match for match in page}
                new_matches = {uid: match for uid, match in page_by_uid.items() if uid not in matches}
                if not new_matches:
                    return list(matches.values())
                matches, offset = matches | new_matches, offset + len(page)
        raise TryAgainError(TOO_MANY_MATCHES)

    def retrieve_study(self, study_instance_uid: str) -> int:
        """Retrieve the study `study_instance_uid` without transcoding, and return the number of refused objects."""
        accept = {"Accept": f"{MULTIPART_DICOM}; transfer-syntax=*"}
        with (
            open_http_client(self.settings) as client,
            client.stream("GET", _get_study_path(study_instance_uid), headers=accept) as response,
        ):
            if response.status_code not in (200, 206):
                raise StudyRetrievalError(f"It failed to send a study. {format_http_error(response)}")
            content_type, sender = response.headers.get("content-type", ""), self.settings.ae_title
            try:
                with MultipartReceiver(content_type, self.storage, sender, study_instance_uid) as receiver:
                    for chunk in response.iter_bytes():
                        receiver.write(chunk)
            except UnusableInputError as error:
                raise StudyRetrievalError(f"Its response is not a study. {error}") from error
        statuses = [result.status for result in receiver.results]
        if StoreStatus.OUT_OF_RESOURCES in statuses:
            raise TryAgainError(f"A study cannot be written to {self.storage.root}. Free disk space.")
        if response.status_code == 206 or not receiver.is_complete or StoreStatus.SUCCESS not in statuses:
            raise StudyRetrievalError("It sent an incomplete study. Have its administrator look at its log.")
        return len(statuses) - statuses.count(StoreStatus.SUCCESS)

    def probe_services(self) -> str:
        """Check QIDO-RS. Return a description, or raise TryAgainError."""
        self.find_matches("STUDY", PROBE_QUERY)
        return "It answers QIDO-RS."


def _get_study_path(study_instance_uid: str) -> str:
    return f"studies/{quote(study_instance_uid, safe='')}"


def _parse_matches(response: httpx.Response) -> list[Dataset]:
    if not response.is_success:
        raise TryAgainError(f"It refuses queries. {format_http_error(response)}")
    try:
        return [Dataset.from_json(dict(match)) for match in response.json()] if response.content else []
    except ValueError, TypeError, KeyError, AttributeError:
        raise TryAgainError("Its response to a query is not DICOM JSON. Check url.") from None
