"""Wraps images and PDF files as DICOM objects, for a PACS that displays neither SEG nor SR."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from PIL import Image
from pydicom import Dataset, uid

from node.outputs.source import create_object
from node.outputs.uids import generate_uid
from pipelines.dicom.datasets import create_reference

SUMMARY_SERIES_NUMBER, CONTOUR_SERIES_NUMBER, PDF_SERIES_NUMBER = 9003, 9004, 9005


def build_captures(
    seg: Dataset,
    images: Iterable[Image.Image],
    series_number: int,
    title: str,
    edition: str,
    predecessors: Sequence[Dataset] = (),
) -> Iterator[Dataset]:
    """Yield `images` as one series of single-frame 8-bit RGB secondary captures, which every viewer displays.

    They belong to the study of `seg`, and reference the `predecessors` that they replace.
    """
    series_uid = generate_uid()
    for instance_number, image in enumerate(images, 1):
        capture = create_object(seg, uid.SecondaryCaptureImageStorage, "OT", series_number, title, edition)
        capture.SeriesInstanceUID, capture.InstanceNumber = series_uid, instance_number
        capture.ImageType, capture.ConversionType = ["DERIVED", "SECONDARY"], "WSD"
        capture.BodyPartExamined, capture.PatientOrientation = "BRAIN", None
        capture.BurnedInAnnotation = "YES" if series_number == SUMMARY_SERIES_NUMBER else "NO"
        if references := [create_reference(item.SOPClassUID, item.SOPInstanceUID) for item in predecessors]:
            capture.ReferencedImageSequence = references
        capture.set_pixel_data(np.asarray(image.convert("RGB")), "RGB", 8, generate_instance_uid=False)
        yield capture


def build_pdf(seg: Dataset, content: bytes, title: str, edition: str) -> Dataset:
    """Return the PDF `content` as an Encapsulated PDF in the study of `seg`, described by `title` and `edition`."""
    document = create_object(seg, uid.EncapsulatedPDFStorage, "DOC", PDF_SERIES_NUMBER, title, edition)
    document.ConversionType = "WSD"
    document.BurnedInAnnotation = "YES"
    document.AcquisitionDateTime = None
    document.DocumentTitle = document.SeriesDescription
    document.ConceptNameCodeSequence = []
    document.MIMETypeOfEncapsulatedDocument = "application/pdf"
    document.EncapsulatedDocumentLength = len(content)
    document.EncapsulatedDocument = content + bytes(len(content) % 2)
    return document
