"""The scope of an erasure: the data that the database links to the patient, and the files whose headers match."""

import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path

from sqlalchemy import or_, select
from sqlalchemy.orm import Session

from db import queries
from db.states import DeliveryState, InstanceState
from db.tables import AuditEntry, Exam, Instance, Output, Patient, Result, Search, Series
from node.admin.erasure.identity import FileIdentity, read_identity
from node.admin.erasure.rows import PatientKey, RowSelection
from node.records.lookup import find_patient
from node.site import Site
from pipelines.errors import UnusableInputError


@dataclass
class MovedExam:
    """Another patient's exam, whose files name the erased patient because `patients move` does not rewrite them."""

    exam: Exam
    series: list[Series]
    results: list[Result]
    outputs: list[Output]

    def list_unretracted_destinations(self) -> list[str]:
        """Return the destinations that have a result under the erased ID and have not received its retraction."""
        destinations = set()
        for output in self.outputs:
            for delivery in output.deliveries:
                if not output.is_notice and delivery.was_attempted:
                    destinations.add(delivery.destination)
                elif output.is_notice and delivery.state is DeliveryState.DELIVERED:
                    destinations.discard(delivery.destination)
        return sorted(destinations)


@dataclass
class ErasureScope:
    """The records, objects and files that an erasure deletes or rewrites."""

    keys: set[PatientKey]
    records: list[Patient]
    names: set[str]
    unshared_ids: set[str]
    """The IDs in `keys` that no remaining patient has under another issuer."""
    former_studies: set[tuple[str, str]] = field(default_factory=set)
    """The patient ID and study UID in the images of exams that were moved to the patient."""
    former_records: list[Patient] = field(default_factory=list)
    """The records that those exams came from, if they are now empty."""
    moved_exams: list[MovedExam] = field(default_factory=list)
    renamed_records: dict[Patient, str] = field(default_factory=dict)
    """Remaining records that have the erased name only through a move, with their replacement names."""
    hashes: set[str] = field(default_factory=set)
    study_uids: set[str] = field(default_factory=set)
    inbox_paths: list[Path] = field(default_factory=list)
    other_object_count: int = 0
    """Objects that are in no exam of the patient."""
    remaining_objects: list[FileIdentity] = field(default_factory=list)
    """Objects that may be the patient's, under another issuer or a former ID. They are reported and kept."""
    unidentified_count: int = 0
    has_searches: bool = False

    @property
    def exams(self) -> list[Exam]:
        return [exam for record in self.records for exam in record.exams]

    @property
    def is_empty(self) -> bool:
        return not (self.records or self.hashes or self.inbox_paths or self.moved_exams or self.has_searches)

    def matches_received(self, identity: FileIdentity) -> bool:
        """Return whether a received object with `identity` belongs to the patient."""
        if (identity.patient_id, identity.issuer) in self.keys or self._matches_former_study(identity):
            return True
        if identity.patient_id not in self.unshared_ids:
            return not identity.patient_id and identity.name in self.names
        return identity.issuer is None or identity.name in self.names

    def matches_generated(self, identity: FileIdentity) -> bool:
        """Return whether an object that the node generated, with `identity`, belongs to the patient.

        Only the ID is compared, because such objects lack an issuer that came from `default_issuers`.
        """
        return identity.patient_id in self.unshared_ids - {""} or self._matches_former_study(identity)

    def matches_search(self, search: Search) -> bool:
        """Return whether `search` is for the patient."""
        return (search.dicom_id, search.issuer) in self.keys or search.dicom_id in self.unshared_ids

    def select_rows(self) -> RowSelection:
        """Return the rows to delete, in a form that also applies to database copies."""
        keys = self.keys | set(map(get_patient_key, self.former_records))
        names = {get_patient_key(record): name for record, name in self.renamed_records.items()}
        output_uids = {output.sop_instance_uid for moved in self.moved_exams for output in moved.outputs}
        return RowSelection(keys, self.hashes, self.study_uids, output_uids, names)

    def _matches_former_study(self, identity: FileIdentity) -> bool:
        return (identity.patient_id, identity.study_uid) in self.former_studies


def get_patient_key(record: Patient) -> PatientKey:
    """Return the patient ID and issuer of `record`."""
    return PatientKey(record.dicom_id, record.issuer)


class ScopeFinder:
    """Finds an `ErasureScope`. File identities are cached, so a second search fits in a write transaction."""

    def __init__(self, site: Site, patient_id: str, issuer: str | None) -> None:
        self._site, self.patient_id, self.issuer = site, patient_id.strip(), issuer and issuer.strip()
        self._identities: dict[str, FileIdentity] = {}

    def find_scope(self, session: Session) -> ErasureScope:
        """Return the patient's current scope. Its rows belong to `session`."""
        storage = self._site.storage
        inbox_paths = *storage.list_inbox_files(), *storage.list_quarantined_files()
        inbox = {path: self._read_cached(path) for path in inbox_paths}
        is_unused = or_(Instance.series_id.is_(None), Instance.state != InstanceState.IN_USE)
        unused_hashes = session.scalars(select(Instance.sha256).where(is_unused))
        unused = {sha256: self._read_cached(storage.get_image_path(sha256)) for sha256 in unused_hashes}
        candidates = _find_records_with_moves(session)
        exams_with_moves = (exam for record in candidates for exam in record.exams)
        moved_identities = self._read_series_identities(session, exams_with_moves)
        scope = self._create_scope(session, [*inbox.values(), *unused.values(), *moved_identities.values()])
        self._add_patient_exams(session, scope)
        self._add_moved_exams(scope, [record for record in candidates if record not in scope.records], moved_identities)

        scope.names |= {
            identity.name
            for identity in (*inbox.values(), *unused.values())
            if identity and identity.name and (identity.patient_id, identity.issuer) in scope.keys
        }
        related_ids = {dicom_id for dicom_id, _ in (*scope.keys, *scope.former_studies)} - {""}
        objects = unused | {path.stem: identity for path, identity in inbox.items()}
        # A file in the inbox can be a second copy of an image that another patient's exam uses.
        kept_hashes = {
            path.stem
            for path in inbox
            if session.scalar(select(Instance.id).where(Instance.sha256 == path.stem, ~is_unused))
        }
        for sha256, identity in objects.items():
            if identity is None:
                scope.unidentified_count += 1
            elif not scope.matches_received(identity):
                scope.remaining_objects += [identity] if identity.patient_id in related_ids else []
            elif sha256 not in scope.hashes and sha256 not in kept_hashes:
                scope.hashes.add(sha256)
                scope.study_uids.add(identity.study_uid)
                scope.other_object_count += 1
        scope.inbox_paths = [path for path, identity in inbox.items() if identity and scope.matches_received(identity)]
        return scope

    def read_file_identity(self, path: Path) -> FileIdentity | None:
        """Return the identity in the file at `path`, or None if the file is missing or has none."""
        with suppress(FileNotFoundError), path.open("rb") as file:
            return read_identity(file, self._site.settings.listener.default_issuers)
        return None

    def read_directory_identity(self, directory: Path) -> FileIdentity | None:
        """Return the identity of the objects in a result or report `directory`, which all name the same patient."""
        return next(filter(None, map(self.read_file_identity, directory.glob("*.dcm"))), None)

    def _read_cached(self, path: Path) -> FileIdentity | None:
        if path.stem not in self._identities and (identity := self.read_file_identity(path)):
            self._identities[path.stem] = identity
        return self._identities.get(path.stem)

    def _read_series_identities(self, session: Session, exams: Iterable[Exam]) -> dict[Series, FileIdentity]:
        """Return the identity of each series of `exams`, from its first readable image. All images in use share it."""
        identities = {}
        for series in (series for exam in exams for series in exam.series):
            paths = map(self._site.storage.get_image_path, list_series_hashes(session, series))
            if identity := next(filter(None, map(self._read_cached, paths)), None):
                identities[series] = identity
        return identities

    def _create_scope(self, session: Session, identities: list[FileIdentity | None]) -> ErasureScope:
        same_id_records = queries.find_patients_by_id(session, self.patient_id)
        records = []
        if any(self.issuer in (None, record.issuer) for record in same_id_records):
            records = find_patient(session, self.patient_id, self.issuer).records
        keys = set(map(get_patient_key, records)) or {PatientKey(self.patient_id, self._select_issuer(identities))}
        ids = {key.dicom_id for key in keys}
        is_remaining = Patient.id.not_in([record.id for record in records])
        shared_ids = session.scalars(select(Patient.dicom_id).where(Patient.dicom_id.in_(ids), is_remaining))
        scope = ErasureScope(keys, records, {record.name for record in records} - {""}, ids - set(shared_ids))
        searches = session.scalars(select(Search).where(Search.dicom_id.in_(ids))).all()
        scope.has_searches = any(map(scope.matches_search, searches))
        return scope

    def _select_issuer(self, identities: list[FileIdentity | None]) -> str:
        """Return the issuer of an ID that has no patient record: the requested one, or the only one in `identities`."""
        if self.issuer is not None:
            return self.issuer
        matches = (identity for identity in identities if identity and identity.patient_id == self.patient_id)
        issuers = sorted({identity.issuer for identity in matches if identity.issuer is not None})
        if len(issuers) > 1:
            issuer_list = ", ".join(f'"{issuer}"' for issuer in issuers)
            raise UnusableInputError(f'The ID "{self.patient_id}" has the issuers {issuer_list}. Add --issuer.')
        return issuers[0] if issuers else ""

    def _add_patient_exams(self, session: Session, scope: ErasureScope) -> None:
        identities = set(self._read_series_identities(session, scope.exams).values())
        patient_ids = {key.dicom_id for key in scope.keys}
        for result in (result for exam in scope.exams for result in exam.results):  # its images may be discarded
            identity = self.read_directory_identity(self._site.storage.results / result.directory)
            identities |= {identity} if identity and identity.patient_id not in patient_ids else set()
        scope.names |= {identity.name for identity in identities} - {""}
        foreign = [identity for identity in identities if (identity.patient_id, identity.issuer) not in scope.keys]
        scope.former_studies = {(identity.patient_id, identity.study_uid) for identity in foreign}
        for dicom_id, issuer in {(identity.patient_id, identity.issuer) for identity in foreign}:
            scope.former_records += [
                record
                for record in queries.find_patients_by_id(session, dicom_id)
                if record.issuer == issuer
                and not (record.exams or record.events or record.aliases or record.merged_into)
            ]
        series = [series for exam in scope.exams for series in exam.series]
        scope.study_uids |= {series.study_instance_uid for series in series}
        is_in_scope = Instance.series_id.in_([series.id for series in series])
        is_conflict = Instance.state == InstanceState.CONFLICTING  # it may be another patient's valid image
        scope.hashes |= set(session.scalars(select(Instance.sha256).where(is_in_scope, ~is_conflict)))

    def _add_moved_exams(
        self, scope: ErasureScope, records: list[Patient], identities: dict[Series, FileIdentity]
    ) -> None:
        """Add the exams of `records` whose files name the patient to `scope`.

        Images without a patient ID have their real patient's name, so erasing the empty ID leaves them unchanged.
        """
        matches = {
            series: identity
            for series, identity in identities.items()
            if identity.patient_id and (identity.patient_id, identity.issuer) in scope.keys
        }
        scope.names |= {identity.name for identity in matches.values()} - {""}
        for exam in (exam for record in records for exam in record.exams):
            series = [series for series in exam.series if series in matches]
            ids = {key.dicom_id for key in scope.keys} - {""}
            if not series:
                ids -= {record.dicom_id for record in exam.patient.root_patient.records}
            results = [result for result in exam.results if self._match_generated(result, ids, scope)]
            outputs = [output for output in exam.outputs if self._match_generated(output, ids, scope)]
            if series or results or outputs:
                scope.moved_exams.append(MovedExam(exam, series, results, outputs))
        for record in (record for record in records if record.name in scope.names):
            other_series = (series for exam in record.exams for series in exam.series if series not in matches)
            names = [identities[series].name for series in other_series if series in identities]
            if record.name not in names:
                scope.renamed_records[record] = next(filter(None, names), "")

    def _match_generated(self, row: Result | Output, ids: set[str], scope: ErasureScope) -> bool:
        """Return whether the objects of `row` have one of `ids`, and if so add their patient name to `scope`."""
        if isinstance(row, Output) and row.is_notice:
            identity = read_identity(BytesIO(zlib.decompress(row.content)), {}) if row.content else None
        else:
            identity = self.read_directory_identity(self._site.storage.results / row.directory)
        if identity is None or identity.patient_id not in ids:
            return False
        scope.names |= {identity.name} - {""}
        return True


def list_series_hashes(session: Session, series: Series) -> Sequence[str]:
    """Return the SHA-256 hashes of the images in use in `series`."""
    query = select(Instance.sha256).where(Instance.series_id == series.id, Instance.state == InstanceState.IN_USE)
    return session.scalars(query).all()


def _find_records_with_moves(session: Session) -> list[Patient]:
    """Return the records involved in a move. Only they can have an exam or a name from another ID."""
    has_moved_exam = Patient.id.in_(select(Exam.patient_id).where(Exam.was_moved))
    has_move_entry = Patient.id.in_(select(AuditEntry.patient_id).where(AuditEntry.action == "move"))
    return list(session.scalars(select(Patient).where(or_(has_moved_exam, has_move_entry))))
