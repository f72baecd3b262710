"""Creates the deliveries of a result, and reads the DICOM objects of its outputs."""

import io
import zlib
from collections.abc import Iterable
from pathlib import Path

import pydicom
from sqlalchemy import select

from db.states import ReviewState
from db.tables import Delivery, Output, Patient, Result
from node.settings.dicom import Destination
from node.settings.output_kinds import OutputKind
from node.site import Site


def get_destinations(site: Site, result: Result) -> list[Destination]:
    """Return the configured destinations that `result` is addressed to."""
    names = result.destinations or ()
    return [destination for destination in site.settings.destinations if destination.name in names]


def create_deliveries(site: Site, result: Result) -> None:
    """Add a delivery of each current output of `result` to each destination that takes its kind and has none."""
    for output in result.current_outputs:
        existing_names = {delivery.destination for delivery in output.deliveries}
        names = (peer.name for peer in get_destinations(site, result) if output.kind in peer.objects)
        output.deliveries += [Delivery(destination=name) for name in names if name not in existing_names]


def requires_acceptance(site: Site, result: Result | None) -> bool:
    """Return whether `result` must be reviewed before it is sent. A notice, whose `result` is None, never waits."""
    return site.settings.release == "after-review" and result is not None and result.review is ReviewState.UNREVIEWED


def belongs_to_patient(dataset: pydicom.Dataset, records: Iterable[Patient]) -> bool:
    """Return whether `dataset` has the patient ID of one of `records`, and no conflicting issuer."""
    dicom_id, issuer = (str(dataset.get(keyword) or "").strip() for keyword in ("PatientID", "IssuerOfPatientID"))
    return any(record.matches_id(dicom_id, issuer) for record in records)


def read_output(site: Site, output: Output, *, headers_only: bool = False) -> list[pydicom.Dataset]:
    """Return the DICOM objects of `output`. The list is empty if its files are missing."""
    sources: list[Path] | list[io.BytesIO]
    if output.is_notice:
        with site.database.begin_read() as session:
            contents = session.scalars(select(Output.content).where(Output.id == output.id))
            sources = [io.BytesIO(zlib.decompress(content)) for content in contents if content]
    else:
        sources = OutputKind(output.kind).list_files(site.storage.results / output.directory)
    return [pydicom.dcmread(source, stop_before_pixels=headers_only) for source in sources]
