"""Clinical events: the treatment and diagnosis data that images do not provide."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

from sqlalchemy import insert, select
from sqlalchemy.orm import Session

from db import queries, tables
from node.records.lookup import find_patient
from node.site import Site
from pipelines.dates import DateOrder, infer_date_order, parse_date
from pipelines.errors import NotFoundError, UnusableInputError
from pipelines.response.visits import Diagnosis, Disease, Event, EventKind
from pipelines.tables import normalise_key, read_table

_SYNONYMS: dict[str, str] = {
    EventKind.SURGERY: "operation resection",
    EventKind.RADIOTHERAPY_END: "endofradiotherapy rtend endofrt radiationend",
    EventKind.NO_RADIOTHERAPY: "nort",
    EventKind.DRUG: "drugs drugstart chemotherapy",
    EventKind.DRUG_END: "endofdrug drugstop",
    EventKind.STEROIDS: "steroid dexamethasone",
    Diagnosis.GLIOBLASTOMA: "gbm idhwildtype",
    Diagnosis.LOWER_GRADE: "lowgrade lgg lowergradeglioma idhmutant",
}
_REQUIRED_COLUMNS = {
    "patient_id": ("patient", "id", "mrn"),
    "date": ("event_date",),
    "event": ("kind", "type", "event_type"),
}
_OPTIONAL_COLUMNS = {"value": ("detail", "details", "dose"), "issuer": ("issuer_of_patient_id", "patient_id_issuer")}
_MAX_VALUE_LENGTH = 200
# The planned end of radiotherapy or of a steroid taper may be entered in advance. A later date has a mistyped year.
_MAX_LEAD_TIME = timedelta(days=120)


@dataclass(frozen=True)
class EventImportSummary:
    """The outcome of `import_events`. `new_patient_ids` are the IDs for which it created a record."""

    added_count: int
    duplicate_count: int
    new_patient_ids: list[str]


def parse_event(event_date: date, kind: str, value: str) -> Event:
    """Return the event with `kind` and `value` normalised. Raise UnusableInputError if an argument is invalid."""
    kind, value = _parse_choice(list(EventKind), kind, "event"), " ".join(value.split())
    if event_date > date.today() + _MAX_LEAD_TIME:
        raise UnusableInputError(f"{event_date} is more than {_MAX_LEAD_TIME.days} days ahead. Check the year.")
    if len(value) > _MAX_VALUE_LENGTH:
        raise UnusableInputError(f"The value has {len(value):,} characters, and the limit is {_MAX_VALUE_LENGTH}.")
    if kind is EventKind.STEROIDS:
        if not (dose := re.fullmatch(r"(\d{1,3}(?:[.,]\d{1,2})?)\s*(?:mg(?:/d(?:ay)?)?)?", value, re.IGNORECASE)):
            raise UnusableInputError(f'"{value}" is no steroid dose. Write mg of dexamethasone a day, as in 4, or 0.')
        value = f"{float(dose[1].replace(',', '.')):g}"
    elif kind in (EventKind.DIAGNOSIS, EventKind.DISEASE):
        value = _parse_choice(list(Diagnosis if kind is EventKind.DIAGNOSIS else Disease), value, kind)
    elif kind in (EventKind.DRUG, EventKind.DRUG_END) and not value:
        raise UnusableInputError("The drug has no name. Give it as the value.")
    return Event(event_date, EventKind(kind), str(value))


def _parse_choice(choices: Sequence[str], text: str, field_name: str) -> str:
    for choice in choices:
        if normalise_key(text) in (normalise_key(choice), *_SYNONYMS.get(choice, "").split()):
            return choice
    raise UnusableInputError(f'"{text}" is no {field_name}. Write one of: {", ".join(choices)}.')


def add_event(site: Site, patient_id: int, event: Event, replaced_id: int | None = None) -> int:
    """Add `event` to the record `patient_id`, in place of the event `replaced_id` if given, and return its ID.

    If the patient already has an equal event, the ID of that event is returned.
    """
    with site.database.begin_write() as session:
        record = session.get_one(tables.Patient, patient_id)
        if replaced_id:
            _delete_event(site, session, replaced_id, record.root_patient)
        return _insert_event(site, session, record.root_patient, event).id


def remove_event(site: Site, event_id: int) -> None:
    """Delete the event `event_id`."""
    with site.database.begin_write() as session:
        _delete_event(site, session, event_id, None)


def import_events(site: Site, path: Path, order: DateOrder | None) -> EventImportSummary:
    """Import all events in the table at `path`, or none if a row is invalid. `order` is inferred if None.

    The write transaction blocks indexing, so it executes no statement per row.
    """
    rows = read_table(path, tuple(_REQUIRED_COLUMNS), tuple(_OPTIONAL_COLUMNS), _REQUIRED_COLUMNS | _OPTIONAL_COLUMNS)
    order, events = order or infer_date_order({row["date"] for row in rows}), []
    for row in rows:
        with _report_line_on_error(path, row):
            events.append(parse_event(parse_date(row["date"], order), row["event"], row["value"]))
    with site.database.begin_write() as session:
        patients, new_ids = _resolve_patients(session, path, rows)
        added_count = _insert_events(site, session, list(zip(patients, events, strict=True)))
    return EventImportSummary(added_count, len(rows) - added_count, new_ids)


@contextmanager
def _report_line_on_error(path: Path, row: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except UnusableInputError as error:
        raise UnusableInputError(f"{path.name}, line {row['line']}: {error} Nothing was imported.") from error


def _resolve_patients(
    session: Session, path: Path, rows: list[dict[str, str]]
) -> tuple[list[tables.Patient], list[str]]:
    """Return the root patient of each of `rows`, and the patient IDs for which a record was created."""
    candidates, new_ids = defaultdict[str, list[tables.Patient]](list), list[str]()
    for record in session.scalars(select(tables.Patient)):
        candidates[record.dicom_id.lstrip("0")].append(record)
    resolved: dict[tuple[str, str], tables.Patient] = {}
    for row in rows:
        if (key := (row["patient_id"], row["issuer"])) not in resolved:
            with _report_line_on_error(path, row):
                resolved[key] = _resolve_patient(session, *key, candidates[row["patient_id"].lstrip("0")], new_ids)
    session.flush()
    return [resolved[row["patient_id"], row["issuer"]] for row in rows], new_ids


def _resolve_patient(
    session: Session, dicom_id: str, issuer: str, candidates: list[tables.Patient], new_ids: list[str]
) -> tables.Patient:
    """Return the root patient of `dicom_id`. Events can precede images, so an unknown ID is created.

    `candidates` are the records whose ID equals `dicom_id` apart from leading zeros. A created record is added to them,
    and its ID to `new_ids`.
    """
    if not dicom_id:
        raise UnusableInputError("The patient ID is empty.")
    if matches := [record for record in candidates if record.dicom_id == dicom_id]:
        patients = {record.root_patient for record in matches if issuer in ("", record.issuer)}
        patients = patients or {record.root_patient for record in matches if len(matches) == 1 and not record.issuer}
        return patients.pop() if len(patients) == 1 else find_patient(session, dicom_id, issuer or None)
    if re.fullmatch(r"\d[.,]\d+E\+\d+", dicom_id, re.IGNORECASE):
        raise UnusableInputError(f"A spreadsheet has rounded the ID to {dicom_id}. Format the column as text.")
    if candidates and (padded_id := queries.find_zero_padded_id(session, dicom_id)):
        raise UnusableInputError(
            f'No patient has the ID "{dicom_id}", but one has "{padded_id}". A spreadsheet drops leading zeros unless '
            "the column is formatted as text."
        )
    new_ids.append(dicom_id)
    session.add(patient := tables.Patient(dicom_id=dicom_id, issuer=issuer, name=""))
    candidates.append(patient)
    return patient


def _insert_events(site: Site, session: Session, events: list[tuple[tables.Patient, Event]]) -> int:
    """Insert those of `events` that are not stored yet, and return their number."""
    merged = session.scalars(select(tables.Patient).where(tables.Patient.merged_into_id.is_not(None)))
    root_ids = {record.id: record.root_patient.id for record in merged}
    stored = session.execute(select(tables.Event.patient_id, tables.Event.date, tables.Event.kind, tables.Event.value))
    existing = {(root_ids.get(patient_id, patient_id), *fields) for patient_id, *fields in stored}
    new_events = [
        (patient, event)
        for patient, event in dict.fromkeys(events)
        if (patient.id, event.date, event.kind, event.value) not in existing
    ]
    if new_events:
        rows = [
            {"patient_id": patient.id, "date": event.date, "kind": event.kind, "value": event.value}
            for patient, event in new_events
        ]
        session.execute(insert(tables.Event), rows)
        entries = [{"patient_id": patient.id, "detail": _format_event(event)} for patient, event in new_events]
        session.execute(insert(tables.AuditEntry).values(actor=site.actor, action="add event"), entries)
    for patient in {patient for patient, _ in new_events}:
        patient.schedule_comparison(delay_s=site.settings.listener.quiet_seconds)
    return len(new_events)


def _insert_event(site: Site, session: Session, patient: tables.Patient, event: Event) -> tables.Event:
    for existing in (stored for record in patient.records for stored in record.events):
        if (existing.date, existing.kind, existing.value) == (event.date, event.kind, event.value):
            return existing
    patient.events.append(row := tables.Event(date=event.date, kind=event.kind, value=event.value))
    _record_change(site, session, patient, "add event", row)
    session.flush()
    return row


def _delete_event(site: Site, session: Session, event_id: int, patient: tables.Patient | None) -> None:
    row = session.get(tables.Event, event_id)
    if row is None or (patient and row.patient.root_patient is not patient):
        raise NotFoundError(f"There is no event {event_id}. `glionode events list` gives the numbers.")
    _record_change(site, session, row.patient, "remove event", row)
    row.patient.events.remove(row)


def _record_change(site: Site, session: Session, patient: tables.Patient, action: str, row: tables.Event) -> None:
    """Audit `action` and schedule a delayed comparison, so that consecutive edits cause only one new report."""
    patient.schedule_comparison(delay_s=site.settings.listener.quiet_seconds)
    site.add_audit_entry(session, action, patient, _format_event(row))


def _format_event(event: Event | tables.Event) -> str:
    return f"{event.date} {event.kind} {event.value}".strip()
