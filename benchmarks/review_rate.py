"""The share of the public exams that need review or are held, with the offline models."""

import sys
from collections import Counter
from functools import partial
from pathlib import Path

from node.models.loading import load_brain_model, load_tumour_model
from node.settings import ModelSettings
from pipelines.chain.dicom_exam import process_exam
from pipelines.chain.segmentation import Models, segment_images
from pipelines.dicom.directory import read_directory
from pipelines.identification.exams import get_single_exam
from pipelines.imaging.nifti import read_nifti
from pipelines.quality.policy import QualityError, get_open_findings
from pipelines.stopwatch import Stopwatch
from pipelines.vocabulary import SEQUENCES
from tests.support.environment import get_public_data


def segment_prepared_case(directory, models):
    return segment_images({role: read_nifti(directory / f"{role}.nii.gz") for role in SEQUENCES}, models, Stopwatch())


def segment_dicom_exam(directory, models):
    return process_exam(get_single_exam(read_directory(directory).series), models, Stopwatch()).segmentation


def main(dicom_directories):
    settings = ModelSettings(brain="deepbet", tumour="compact")
    tumour_model = load_tumour_model(settings, "compact")
    cases = [path.parent for path in sorted(get_public_data("glioma").glob("*/t1.nii.gz"))]
    runs = {case: partial(segment_prepared_case, case, Models(None, tumour_model)) for case in cases}
    models = Models(load_brain_model(settings), tumour_model)
    runs |= {directory: partial(segment_dicom_exam, directory, models) for directory in dicom_directories}
    outcomes = Counter()
    for directory, run in runs.items():
        try:
            findings = get_open_findings(run().findings)
            outcome = "need review" if findings else "flow unattended"
        except QualityError as error:
            outcome, findings = "are held", [error.finding]
        outcomes[outcome] += 1
        for finding in findings:
            print(directory.name, finding.severity, finding.code, finding.message, flush=True)
    for outcome, count in outcomes.most_common():
        print(f"{count} of {len(runs)} exams {outcome} ({count / len(runs):.1%})")


if __name__ == "__main__":
    main(list(map(Path, sys.argv[1:])))
