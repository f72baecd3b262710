"""Series identification from names and series numbers alone, on the labelled TCGA-GBM studies."""

import csv
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from pipelines.dicom.header import read_header
from pipelines.dicom.series import DicomSeries, group_by
from pipelines.identification.selection import select_series
from pipelines.vocabulary import SEQUENCES
from tests.support.environment import get_public_data
from tests.support.images import create_series, save_images


def evaluate_studies():
    """Yields the study's number, "right", "wrong" or "held", its rows and its selection."""
    with tempfile.TemporaryDirectory() as directory:
        untagged_series = create_series(
            ScanningSequence="", RepetitionTime=None, EchoTime=None, InversionTime=None, ContrastBolusAgent=""
        )
        images = [read_header(path) for path in save_images(untagged_series[:2], Path(directory)).iterdir()]
    with get_public_data("series_names.tsv").open(newline="") as file:
        studies = group_by(csv.DictReader(file, delimiter="\t"), lambda row: row["study"])
    for rows in studies:
        if not set(SEQUENCES) <= {row["label"] for row in rows}:
            continue
        labels = {}
        for row in rows:
            tags = {"description": row["description"], "series_number": int(row["series_number"])}
            labels[DicomSeries(tuple(replace(image, **tags) for image in images))] = row["label"]
        selection = select_series(list(labels))
        is_wrong = any(labels[choice.series] != role for role, choice in selection.selected.items())
        outcome = "held" if not selection.has_all_sequences else "wrong" if is_wrong else "right"
        yield int(rows[0]["study"]), outcome, labels, selection


if __name__ == "__main__":
    outcomes = list(evaluate_studies())
    for name, remainders in (("odd (the rules were written on these)", {1}), ("even (held out)", {0}), ("all", {0, 1})):
        counts = Counter(outcome for number, outcome, *_ in outcomes if number % 2 in remainders)
        shares = ", ".join(f"{key} {counts[key] / counts.total():.1%}" for key in ("right", "wrong", "held"))
        print(f"{counts.total()} studies, {name}: {shares}")
