"""The attributes of a DICOM file that the pipeline uses, read without its pixel data."""

import re
import zlib
from dataclasses import dataclass
from datetime import date, datetime
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import pydicom
from pydicom import Dataset, uid
from pydicom.dataelem import DataElement, RawDataElement, convert_raw_data_element
from pydicom.filereader import read_file_meta_info
from pydicom.multival import MultiValue
from pydicom.tag import BaseTag, Tag
from pydicom.valuerep import DA, DT, TM

from pipelines.errors import UnusableInputError
from pipelines.limits import MAX_FRAMES, MAX_OBJECT_BYTES
from pipelines.provenance import SOFTWARE

# Archives contain many values that violate the standard's length and character rules. They are read, and copied to
# outputs, unchanged. pydicom's validation warnings would also write them to the log.
pydicom.config.settings.reading_validation_mode = pydicom.config.IGNORE
pydicom.config.settings.writing_validation_mode = pydicom.config.IGNORE

_FILE_META_OFFSET = 144  # the preamble, "DICM" and the group length
_MAX_DEFLATE_RATIO = 1032  # the upper bound of the deflate format
MR_CLASSES = (uid.MRImageStorage, uid.EnhancedMRImageStorage, uid.LegacyConvertedEnhancedMRImageStorage)
_LOSSY_SYNTAXES = {uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit}
POSSIBLY_LOSSY_SYNTAXES = {*_LOSSY_SYNTAXES, uid.JPEGLSNearLossless, uid.JPEG2000, uid.HTJ2K}
_COMPONENTS = {"P": "phase", "PHASE": "phase", "R": "real", "REAL": "real", "I": "imaginary", "IMAGINARY": "imaginary"}


@dataclass(frozen=True)
class PatientHeader:
    """The patient attributes of a DICOM file."""

    id: str
    issuer: str
    name: str
    birth_date: str
    sex: str
    """M, F or empty. "Other" is read as empty, because anonymisers write it."""


@dataclass(frozen=True)
class Anatomy:
    """The attributes, besides the series description, that indicate the body part."""

    body_part: str = ""
    """Body Part Examined, or else the meaning of the anatomic region's code."""
    procedure: str = ""
    """The descriptions of the study and of its protocol."""
    coil: str = ""
    is_feet_first: bool = False


@dataclass(frozen=True)
class Contrast:
    """The acquisition parameters that determine tissue contrast. A value that the header lacks is None."""

    repetition_ms: float | None
    echo_ms: float | None
    inversion_ms: float | None
    flip_degrees: float | None
    b_value: float | None
    component: str
    technique: frozenset[str]
    """The terms of ScanningSequence: SE, GR, IR, EP."""
    image_type: tuple[str, ...]


@dataclass(frozen=True)
class Frame:
    """The geometry, rescale values and contrast parameters of one 2D image."""

    path: Path
    index: int
    """The zero-based index of the frame within its file."""
    size: tuple[int, ...]
    position: tuple[float, ...]
    orientation: tuple[float, ...]
    pixel_spacing_mm: tuple[float, ...]
    slope: float
    intercept: float
    time_point: str
    acquisition_number: str
    contrast: Contrast

    @property
    def has_geometry(self) -> bool:
        lengths = len(self.size), len(self.position), len(self.orientation), len(self.pixel_spacing_mm)
        return lengths == (2, 3, 6, 2)


@dataclass(frozen=True)
class InstanceHeader:
    """The parsed header of one DICOM file."""

    path: Path
    sender: str
    """The AE title that the file was received from, if its file meta information has one."""
    sop_class_uid: str
    sop_instance_uid: str
    series_instance_uid: str
    study_instance_uid: str
    patient: PatientHeader
    description: str
    protocol_name: str
    series_number: int | None
    acquired_on: date | None
    acquired_at: datetime | None
    """In the scanner's local time, without a time zone."""
    has_acquisition_time: bool
    """Whether the header has an acquisition or series time. The study time is often wrong."""
    age_years: float | None
    contrast_agent: str
    is_own_output: bool
    is_colour: bool
    is_lossy: bool
    frames: tuple[Frame, ...]
    """Empty unless the instance is an MR image."""
    anatomy: Anatomy = Anatomy()

    @property
    def is_mr_image(self) -> bool:
        return bool(self.frames) and not self.is_own_output


_get_tag = cache(Tag)


def _read_values(dataset: Dataset, tag: BaseTag) -> tuple[Any, ...]:
    element = dataset.get_item(tag)
    if not isinstance(element, RawDataElement):
        return _get_element_values(element)
    charset = dataset.original_character_set
    return _decode_values(element._replace(value_tell=0), (charset,) if isinstance(charset, str) else tuple(charset))


@lru_cache(maxsize=1000)
def _decode_values(raw: RawDataElement, character_sets: tuple[str, ...]) -> tuple[Any, ...]:
    """Return the values of `raw`. Cached: decoding takes as long as reading, and a series repeats nearly all values."""
    return _get_element_values(convert_raw_data_element(raw, encoding=list(character_sets)))


def _get_element_values(element: DataElement | None) -> tuple[Any, ...]:
    if element is None or element.is_empty:
        return ()
    return tuple(element.value) if isinstance(element.value, MultiValue | list) else (element.value,)


class _Attributes:
    """Looks up attributes in several datasets in order, such as per-frame groups, shared groups and the top level."""

    def __init__(self, *datasets: Dataset) -> None:
        self._datasets = datasets

    def get_values(self, *keywords: str) -> list[Any]:
        """Return the values of the first of `keywords` that has any."""
        for tag in map(_get_tag, keywords):
            for dataset in self._datasets:
                if values := _read_values(dataset, tag):
                    return list(values)
        return []

    def get_item(self, keyword: str) -> _Attributes:
        """Return the attributes of the first item of the sequence `keyword`, which are empty if there is none."""
        return _Attributes(*(items[0] for dataset in self._datasets if (items := dataset.get(keyword))))

    def get_text(self, *keywords: str) -> str:
        return "\\".join(map(str, self.get_values(*keywords))).replace("\0", "").strip()

    def get_numbers(self, *keywords: str) -> tuple[float, ...]:
        try:
            return tuple(map(float, self.get_values(*keywords)))
        except ValueError:  # an invalid number does not make the whole image unreadable
            return ()

    def get_number(self, *keywords: str) -> float | None:
        """Return the first value of `keywords`, or None if it is absent or 0, as for a timing that does not apply."""
        return next(iter(self.get_numbers(*keywords)), None) or None


def read_header(path: Path) -> InstanceHeader:
    """Return the header of the DICOM file at `path`. Raises UnusableInputError if it is damaged or exceeds a limit."""
    try:
        _check_size(path)
        dataset = pydicom.dcmread(path, stop_before_pixels=True, defer_size="1 MB")  # such as an embedded PDF
        if (_Attributes(dataset).get_number("NumberOfFrames") or 0) > MAX_FRAMES:
            raise UnusableInputError(f"{path.name} has more frames than the limit of {MAX_FRAMES:,}.")
        return _parse_instance(path, dataset)
    except UnusableInputError:
        raise
    except Exception as error:  # pydicom raises many exception types on damaged files
        raise UnusableInputError(f"{path.name} is damaged ({type(error).__name__}). Send or copy it again.") from error


def _check_size(path: Path) -> None:
    """Raise if the inflated size of `path` exceeds the limit. pydicom inflates a whole file even to read its header."""
    if (size := path.stat().st_size) * _MAX_DEFLATE_RATIO <= MAX_OBJECT_BYTES:
        return
    meta = read_file_meta_info(path)
    if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
        size, inflater = 0, zlib.decompressobj(-zlib.MAX_WBITS)
        with path.open("rb") as file:
            file.seek(_FILE_META_OFFSET + meta.FileMetaInformationGroupLength)
            while size <= MAX_OBJECT_BYTES and (block := file.read(2**14)):
                size += len(inflater.decompress(block))
    if size > MAX_OBJECT_BYTES:
        raise UnusableInputError(f"{path.name} is larger than the limit of {MAX_OBJECT_BYTES / 1e9:g} GB.")


def _parse_instance(path: Path, dataset: Dataset) -> InstanceHeader:
    header = _Attributes(dataset)
    uids = [header.get_text(f"{name}UID") for name in ("SOPClass", "SOPInstance", "SeriesInstance", "StudyInstance")]
    if not all(uids):
        raise UnusableInputError(f"{path.name} lacks its class, instance, series or study UID. Send or copy it again.")
    series_numbers, sex = header.get_numbers("SeriesNumber"), header.get_text("PatientSex").upper()
    acquired_on, acquired_at = _parse_acquisition_time(header)
    frames = _list_frame_attributes(dataset) if uids[0] in MR_CLASSES else []
    return InstanceHeader(
        path=path,
        sender=_Attributes(dataset.file_meta).get_text("SendingApplicationEntityTitle"),
        sop_class_uid=uids[0],
        sop_instance_uid=uids[1],
        series_instance_uid=uids[2],
        study_instance_uid=uids[3],
        patient=PatientHeader(
            id=header.get_text("PatientID"),
            issuer=header.get_text("IssuerOfPatientID"),
            name=header.get_text("PatientName"),
            birth_date=header.get_text("PatientBirthDate"),
            sex=sex if sex in ("M", "F") else "",
        ),
        description=header.get_text("SeriesDescription"),
        protocol_name=header.get_text("ProtocolName"),
        series_number=int(series_numbers[0]) if series_numbers else None,
        acquired_on=acquired_on,
        acquired_at=acquired_at,
        has_acquisition_time=bool(header.get_text("AcquisitionDateTime", "AcquisitionTime", "SeriesTime")),
        age_years=_parse_age_years(header, acquired_on),
        contrast_agent=_parse_contrast_agent(dataset),
        is_own_output=header.get_text("ManufacturerModelName") == SOFTWARE,
        is_colour=not (header.get_text("PhotometricInterpretation") or "MONOCHROME").startswith("MONOCHROME"),
        is_lossy=_is_lossy(header.get_text("LossyImageCompression"), dataset.file_meta.TransferSyntaxUID),
        frames=tuple(_parse_frame(path, *item) for item in enumerate(frames)),
        anatomy=_parse_anatomy(frames[0]) if frames else Anatomy(),
    )


def _parse_anatomy(frame: _Attributes) -> Anatomy:
    study = frame.get_text("StudyDescription", "PerformedProcedureStepDescription", "RequestedProcedureDescription")
    return Anatomy(
        body_part=frame.get_text("BodyPartExamined")
        or frame.get_item("AnatomicRegionSequence").get_text("CodeMeaning"),
        procedure=f"{study}, {frame.get_text('ProtocolName')}",
        coil=frame.get_text("ReceiveCoilName"),
        is_feet_first=frame.get_text("PatientPosition").startswith("FF"),
    )


def _is_lossy(lossy_flag: str, transfer_syntax: uid.UID) -> bool:
    return lossy_flag == "01" or transfer_syntax in (_LOSSY_SYNTAXES if lossy_flag == "00" else POSSIBLY_LOSSY_SYNTAXES)


def _list_macros(groups: Dataset) -> list[Dataset]:
    """Return the functional group macros in `groups`, except private ones, where Philips redefines standard tags."""
    sequences = [groups[tag] for tag in groups.keys() if not tag.is_private]  # noqa: SIM118
    return [sequence.value[0] for sequence in sequences if sequence.VR == "SQ" and sequence.value]


def _list_frame_attributes(dataset: Dataset) -> list[_Attributes]:
    shared = [macro for groups in dataset.get("SharedFunctionalGroupsSequence", []) for macro in _list_macros(groups)]
    frames = dataset.get("PerFrameFunctionalGroupsSequence") or [Dataset()]
    return [_Attributes(*_list_macros(groups), *shared, dataset) for groups in frames]


def _parse_frame(path: Path, index: int, frame: _Attributes) -> Frame:
    image_type = tuple(str(term).upper() for term in frame.get_values("FrameType", "ImageType"))
    components = (_COMPONENTS.get(term) for term in (frame.get_text("ComplexImageComponent"), *image_type[2:]))
    enhanced_terms = {
        "SE": frame.get_text("EchoPulseSequence") in ("SPIN", "BOTH"),
        "GR": frame.get_text("EchoPulseSequence") == "GRADIENT",
        "IR": frame.get_text("InversionRecovery") == "YES",
        "EP": frame.get_text("EchoPlanarPulseSequence") == "YES",
    }
    technique = {*frame.get_values("ScanningSequence"), *(term for term, applies in enhanced_terms.items() if applies)}
    return Frame(
        path=path,
        index=index,
        size=tuple(frame.get_values("Rows") + frame.get_values("Columns")),
        position=frame.get_numbers("ImagePositionPatient"),
        orientation=frame.get_numbers("ImageOrientationPatient"),
        pixel_spacing_mm=frame.get_numbers("PixelSpacing"),
        slope=frame.get_number("RescaleSlope") or 1.0,
        intercept=frame.get_number("RescaleIntercept") or 0.0,
        time_point=frame.get_text("TemporalPositionIndex", "TemporalPositionIdentifier"),
        acquisition_number=frame.get_text("AcquisitionNumber"),
        contrast=Contrast(
            repetition_ms=frame.get_number("RepetitionTime"),
            echo_ms=frame.get_number("EffectiveEchoTime", "EchoTime"),
            inversion_ms=frame.get_number("InversionTimes", "InversionTime"),
            flip_degrees=frame.get_number("FlipAngle"),
            b_value=frame.get_number("DiffusionBValue"),
            component=next(filter(None, components), "magnitude"),
            technique=frozenset(technique),
            image_type=image_type,
        ),
    )


def _parse_contrast_agent(dataset: Dataset) -> str:
    frame = _list_frame_attributes(dataset)[0] if "ContrastBolusAgentSequence" in dataset else _Attributes(dataset)
    if frame.get_text("ContrastBolusAgentAdministered") == "NO":
        return ""
    coded = _Attributes(*dataset.get("ContrastBolusAgentSequence", []))
    return frame.get_text("ContrastBolusAgent") or coded.get_text("CodeMeaning")


def _parse_temporal(vr_class: type[DA | TM | DT], text: str) -> Any:
    try:
        return vr_class(text)
    except ValueError:
        return None


def _parse_age_years(header: _Attributes, exam_date: date | None) -> float | None:
    """Return the age at `exam_date`, or None if it is 0: anonymisers write that, or the exam date as the birth date."""
    birth_date = _parse_temporal(DA, header.get_text("PatientBirthDate"))
    if birth_date and exam_date and birth_date < exam_date:
        return float((exam_date - birth_date).days / 365.25)
    age = re.fullmatch(r"(\d+)([DWMY])", header.get_text("PatientAge"))
    return int(age[1]) / {"D": 365, "W": 52, "M": 12, "Y": 1}[age[2]] or None if age else None


def _parse_acquisition_time(header: _Attributes) -> tuple[date | None, datetime | None]:
    """Return the acquisition date and timestamp. The study's are a fallback: they often date the order or import."""
    text = header.get_text("AcquisitionDateTime")
    if (timestamp := _parse_temporal(DT, text)) and len(text) >= 12:
        return timestamp.date(), datetime.combine(timestamp.date(), timestamp.time())
    levels = ("Acquisition", "Series", "Study", "Content")
    exam_date = next(filter(None, (_parse_temporal(DA, header.get_text(f"{level}Date")) for level in levels)), None)
    times = (_parse_temporal(TM, header.get_text(f"{level}Time").replace(":", "")) for level in levels)
    time = next((time for time in times if time is not None), None)
    if exam_date is None:
        return None, None
    return date.fromordinal(exam_date.toordinal()), None if time is None else datetime.combine(exam_date, time)
