"""Erasure of a patient from the database and from every file under `data_dir`. The node may be running."""

import shutil
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import batched
from pathlib import Path
from uuid import uuid4

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from db.compaction import CompactionBlockedError, compact_database
from db.states import ExamState, FetchState, InstanceState
from db.tables import Base, Commitment, Instance, Search
from node.admin.erasure.identity import remove_identity
from node.admin.erasure.journal import ErasureJournal
from node.admin.erasure.rows import PatientKey, delete_rows, erase_from_copies, find_issuers_in_copies
from node.admin.erasure.scope import ErasureScope, MovedExam, ScopeFinder, list_series_hashes
from node.admin.orphaned_files import list_referenced_directories
from node.records.state_machine import schedule_recheck
from node.site import Site
from node.stages.ingest.indexing import reindex_instances
from pipelines.errors import NotFoundError, SetupError, TryAgainError

_JOB_TIMEOUT_S, _INDEXING_TIMEOUT_S, _POLL_INTERVAL_S = 120.0, 10.0, 0.1
_BATCH_SIZE = 5000


def erase_patient(site: Site, patient_id: str, issuer: str | None) -> list[str]:
    """Erase the patient with `patient_id` and `issuer`. Return descriptions of the data that may remain."""
    return Erasure(site, patient_id, issuer).run()


class Erasure:
    """The erasure of a patient ID and all IDs merged with it. The constructor finds the scope and deletes nothing."""

    def __init__(self, site: Site, patient_id: str, issuer: str | None) -> None:
        self._site, self._finder = site, ScopeFinder(site, patient_id, issuer)
        self._journal = ErasureJournal(site.storage, self._finder.patient_id)
        with site.database.begin_read() as session:
            self._set_scope(self._finder.find_scope(session))
        if self._scope.is_empty and not self._journal.is_resumed:
            self._find_in_copies()
        elif self._scope.is_empty:
            self._description = f"what an unfinished erasure left of {self._finder.patient_id}"

    def describe_scope(self) -> str:
        """Return a description of the data that `run` erases."""
        return self._description

    def run(self) -> list[str]:
        """Erase the scope, and return descriptions of the data that may remain.

        After any exception, a new `Erasure` for the same patient completes the erasure.
        """
        self._journal.record_progress()
        try:
            self._stop_ingestion()
            erase_from_copies(self._site, self._row_selection)
            with self._site.database.begin_write() as session:
                if not (scope := self._finder.find_scope(session)).is_empty:
                    self._set_scope(scope)
                self._erase_scope(session, scope)
            self._remove_unreferenced_files()
            compact_database(self._site.database.engine)
        except CompactionBlockedError as error:
            raise TryAgainError(
                f"The erasure is not complete ({self._description}). "
                f"The database's files still hold the patient, because {error}. "
                "End that transaction, such as an SQL shell's or a backup's, and repeat this command."
            ) from error
        self._wait_for_jobs()
        self._remove_unreferenced_files()
        self._journal.delete_file()
        return self._list_uncovered()

    def _set_scope(self, scope: ErasureScope) -> None:
        """Store `scope` and the values derived from it. The session that loaded `scope` must still be open."""
        self._scope, self._row_selection, self._description = scope, scope.select_rows(), _describe_scope(scope)

    def _find_in_copies(self) -> None:
        """Find the patient in the database copies, which release 0.3.0 did not erase, or raise NotFoundError."""
        patient_id, issuer = self._finder.patient_id, self._finder.issuer
        issuers = find_issuers_in_copies(self._site, patient_id)
        if not (issuers if issuer is None else issuer in issuers):
            issuer_clause = "" if issuer is None else f' and the issuer "{issuer}"'
            raise NotFoundError(
                f'No patient or stored object has the ID "{patient_id}"{issuer_clause}. '
                "`glionode status` lists the latest exams."
            )
        if issuer is None:
            self._scope.keys = {PatientKey(patient_id, copy_issuer) for copy_issuer in issuers}
            self._set_scope(self._scope)

    def _stop_ingestion(self) -> None:
        """Cancel retrievals, which would recreate the patient, and wait until the node has indexed its inbox files."""
        is_served = self._site.storage.is_served()

        def cancel_searches() -> bool:
            with self._site.database.begin_write() as session:
                query = select(Search).where(Search.dicom_id.in_({key.dicom_id for key in self._scope.keys}))
                searches = filter(self._scope.matches_search, session.scalars(query))
                pending = [search for search in searches if search.state is FetchState.PENDING]
                if is_served and any(search.was_answered and search.due_at is None for search in pending):
                    return False
                is_pending = Search.id.in_([search.id for search in pending])
                session.execute(update(Search).where(is_pending).values(state=FetchState.FAILED, due_at=None))
                return True

        if not _wait_until(cancel_searches, _JOB_TIMEOUT_S):
            raise TryAgainError(
                f"Nothing is erased: the node was still retrieving a study of the patient after {_JOB_TIMEOUT_S:g} s. "
                "Repeat this command later, or stop the node first."
            )
        if is_served:
            inbox_paths = self._site.storage.list_inbox_files()
            _wait_until(lambda: not any(map(Path.exists, inbox_paths)), _INDEXING_TIMEOUT_S)

    def _erase_scope(self, session: Session, scope: ErasureScope) -> None:
        """Delete the rows and files of `scope`. Files are deleted before the commit, so that none outlasts its row."""
        storage, exams = self._site.storage, scope.exams
        affected_exams = [*exams, *(moved.exam for moved in scope.moved_exams)]
        is_processing = any(exam.state is ExamState.PROCESSING for exam in affected_exams)
        scope.hashes |= {sha256 for sha256 in self._journal.hashes if not storage.get_image_path(sha256).exists()}
        self._journal.record_progress(scope.hashes, storage.remove_orphaned_workspaces() if is_processing else ())

        directories = {result.directory for exam in exams for result in exam.results}
        directories |= {output.directory for exam in exams for output in exam.outputs}
        directories |= {proposal.directory for exam in exams for proposal in exam.proposals}
        for moved in scope.moved_exams:
            directories |= self._remove_identity_from(session, moved, scope)
        foreign_copies = _detach_conflicts(session, scope)
        _delete_commitments(session, scope.hashes)
        session.flush()
        delete_rows(session.connection(), Base.metadata, scope.select_rows())
        for path in (*scope.inbox_paths, *map(storage.get_image_path, scope.hashes)):
            path.unlink(missing_ok=True)
        for name in directories - {""}:
            _remove_directory(storage.results / name)
        session.expunge_all()
        reindex_instances(self._site, session, foreign_copies)
        if not scope.is_empty:
            self._site.add_audit_entry(session, "erase", None, f"a patient with {len(exams)} exams")

    def _remove_identity_from(self, session: Session, moved: MovedExam, scope: ErasureScope) -> set[str]:
        """Remove the patient's attributes from the images and results of `moved`.

        Return the directories of its reports, which must be deleted because the name is burned in.
        """
        storage, exam = self._site.storage, moved.exam
        paths = [path for result in moved.results for path in (storage.results / result.directory).glob("*.dcm")]
        for series in moved.series:
            paths += map(storage.get_image_path, list_series_hashes(session, series))
            series.birth_date = series.sex = ""
        for path in filter(Path.exists, paths):
            try:
                remove_identity(path, scope.names | {key.dicom_id for key in scope.keys})
            except OSError:
                raise
            except Exception as error:  # pydicom raises many exception types on damaged files
                raise SetupError(
                    f"The erasure is not complete: {path} of exam {exam.id} names the patient and cannot be rewritten "
                    f"({type(error).__name__}). Run `glionode discard {exam.id}`, and repeat this command."
                ) from error
        if exam.is_unfinished:  # a new revision invalidates work that has read the old headers
            schedule_recheck(exam)
        else:
            exam.revision = uuid4()
        exam.patient.schedule_comparison()
        self._site.add_audit_entry(session, "erase former ID", exam.patient, f"exam {exam.id}")
        return {output.directory for output in moved.outputs} - {result.directory for result in exam.results}

    def _remove_unreferenced_files(self) -> None:
        """Delete the patient's files that no row references: those of killed processes and of running jobs."""
        storage, scope, finder = self._site.storage, self._scope, self._finder
        storage.remove_orphaned_workspaces()
        paths = [*storage.temp_directory.iterdir(), *storage.results.iterdir()]
        with self._site.database.begin_read() as session:
            referenced = list_referenced_directories(session)
        for path in (path for path in paths if path.name not in referenced):
            if path.is_dir():
                if (identity := finder.read_directory_identity(path)) and scope.matches_generated(identity):
                    _remove_directory(path)
            elif not path.suffix and (identity := finder.read_file_identity(path)) and scope.matches_received(identity):
                path.unlink(missing_ok=True)

    def _wait_for_jobs(self) -> None:
        storage, names = self._site.storage, self._journal.workspace_names
        if not _wait_until(lambda: names.isdisjoint(storage.remove_orphaned_workspaces()), _JOB_TIMEOUT_S):
            raise TryAgainError(
                f"The erasure is not complete ({self._description}). "
                f"A job that may write images of the patient to {storage.temp_directory} "
                f"was still running after {_JOB_TIMEOUT_S:g} s. Repeat this command later, or stop the node first."
            )

    def _list_uncovered(self) -> list[str]:
        scope = self._scope
        counts = Counter(PatientKey(identity.patient_id, identity.issuer or "") for identity in scope.remaining_objects)
        uncovered = [f"{count} objects under the ID {key.title}" for key, count in sorted(counts.items())]
        if scope.unidentified_count:
            uncovered.append(f"{scope.unidentified_count} files in which no patient can be read")
        if self._site.database.engine.name != "sqlite":
            uncovered.append("PostgreSQL's write-ahead log until it is recycled, and its archives and replicas")
        return uncovered


def _describe_scope(scope: ErasureScope) -> str:
    description = f"{' and '.join(sorted(key.title for key in scope.keys))}, with {len(scope.exams)} exams"
    if scope.other_object_count:
        description += f" and {scope.other_object_count} other objects"
    for record in scope.former_records:
        description += f', and the empty record of the former ID "{record.title}"'
    for moved in scope.moved_exams:
        description += (
            f", and this patient's attributes, reports and notices in exam {moved.exam.id}, "
            f"whose images and results stay with {moved.exam.patient.title}"
        )
        if destinations := moved.list_unretracted_destinations():
            description += f" (its result in {', '.join(destinations)} is not retracted: remove it there)"
    for record in scope.renamed_records.keys() - scope.former_records:
        description += f', and the name that a move left in the record "{record.title}"'
    return description


def _detach_conflicts(session: Session, scope: ErasureScope) -> list[Instance]:
    """Detach and return other patients' conflicting copies in the exams of `scope`.

    A copy with a known UID belongs to the exam of the first copy, whichever patient it names.
    """
    foreign_copies, exams = [], scope.exams
    for copy in session.scalars(select(Instance).where(Instance.state == InstanceState.CONFLICTING)).all():
        assert copy.series
        exam = copy.series.exam
        if copy.sha256 in scope.hashes and exam not in exams:
            schedule_recheck(exam)
        elif copy.sha256 not in scope.hashes and exam in exams:
            copy.series = None
            foreign_copies.append(copy)
    return foreign_copies


def _delete_commitments(session: Session, hashes: set[str]) -> None:
    instance_uids: set[str] = set()
    for batch in batched(hashes, _BATCH_SIZE, strict=False):
        instance_uids.update(session.scalars(select(Instance.sop_instance_uid).where(Instance.sha256.in_(batch))))
    for request in session.scalars(select(Commitment)).all():
        if any(instance_uid in instance_uids for _, instance_uid in request.instances):
            session.delete(request)


def _remove_directory(directory: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(directory)


def _wait_until(condition: Callable[[], bool], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_INTERVAL_S)
    return True
