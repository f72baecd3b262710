"""Discovery of the cases in a data set: a directory per case as in BraTS, nnU-Net's raw layout, or bare label maps."""

import json
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from pipelines.aliases import parse_label, parse_role
from pipelines.errors import UnusableInputError
from pipelines.research.labels.maps import get_label_values, read_labels
from pipelines.research.labels.schemes import LABEL_MAPPINGS, LabelMapping, LabelScheme, infer_brats_scheme
from pipelines.tables import read_table
from pipelines.vocabulary import SEQUENCES, Label, Role

_FILE_PATTERN = re.compile(r"(?:(?P<case>[^.].*)[-_])?(?P<part>[a-z0-9]+)\.nii(?:\.gz)?", re.IGNORECASE)
_LABEL_SUFFIXES = ("seg", "gtv", "labels")
_NIFTI_GLOB = "*.[nN][iI][iI]*"
# The directories into which commands move previous outputs.
_ARCHIVE_NAME = re.compile(r"before-\d{4}-\d\d-\d\d-\d{6}")
_COLUMN_ALIASES = {
    "case": ("case_id", "case_name"),
    "split": ("set", "subset", "partition", "data_split"),
    "patient": ("patient_id", "subject", "subject_id", "participant", "participant_id", "mrn"),
}
_SPLIT_ALIASES = {"train": "training", "val": "validation", "valid": "validation"}


@dataclass(frozen=True)
class CaseFiles:
    """The file paths of one case, with its patient and split."""

    name: str
    labels: Path
    images: dict[Role, Path]
    patient: str
    is_held_out: bool = False
    source_patients: tuple[str, ...] = ()
    """The patients whose images or labels a synthetic case contains."""


def find_cases(directory: Path) -> list[CaseFiles]:
    """Return the cases in `directory`. If it has a case table, return only the listed ones, with their splits."""
    if (directory / "labelsTr").is_dir():
        cases = _find_raw_cases(directory)
    else:
        nested = [path for path in directory.glob(f"[!.]*/{_NIFTI_GLOB}") if not _ARCHIVE_NAME.match(path.parent.name)]
        cases = _group_case_files(directory, [*directory.glob(_NIFTI_GLOB), *nested])
    if not cases:
        raise UnusableInputError(f"{directory} has no label map. Expected CASE/seg.nii.gz, next to the images.")
    return _apply_case_table(cases, table) if (table := find_case_table(directory)) else list(cases.values())


def find_case(label_path: Path) -> CaseFiles | None:
    """Return the case whose label map is `label_path`, in a case directory or in nnU-Net's raw layout."""
    directory = label_path.absolute().parent
    root, is_raw = directory.parent, directory.name == "labelsTr"
    cases = _find_raw_cases(root) if is_raw else _group_case_files(root, directory.glob(_NIFTI_GLOB))
    return next((case for case in cases.values() if case.labels.samefile(label_path)), None)


def get_dataset_directory(label_path: Path) -> Path:
    """Return the directory whose dataset.json applies to `label_path`.

    Only a case directory or labelsTr inherits the dataset.json of its parent.
    """
    directory, name = label_path.absolute().parent, label_path.name.partition(".nii")[0]
    is_case_directory = name.casefold() in _LABEL_SUFFIXES or name.rpartition("-")[0] == directory.name
    is_case_directory |= name.rpartition("_")[0] == directory.name or directory.name == "labelsTr"
    return directory.parent if is_case_directory and not (directory / "dataset.json").exists() else directory


def find_case_table(directory: Path) -> Path | None:
    """Return the cases.tsv or cases.csv in `directory`, or None. Two tables raise UnusableInputError."""
    tables: dict[None, Path] = {}
    for path in sorted(directory.iterdir()):
        if path.name.casefold() in ("cases.tsv", "cases.csv"):
            _insert_unique(tables, None, path, "lists of the cases")
    return tables.get(None)


def resolve_label_mapping(directory: Path, cases: list[CaseFiles], scheme: LabelScheme | None) -> LabelMapping:
    """Return the mapping of `scheme`, else that of the dataset.json in `directory`, else one inferred from `cases`."""
    if scheme:
        return LABEL_MAPPINGS[scheme]
    if (declared := read_label_mapping(directory)) is not None:
        return declared
    if all(case.labels.name.casefold().removesuffix(".gz").endswith("gtv.nii") for case in cases):
        return LABEL_MAPPINGS[LabelScheme.GTV]
    with ThreadPoolExecutor() as executor:
        values = set().union(*executor.map(lambda case: get_label_values(read_labels(case.labels)), cases))
    if not values & {3, 4}:
        raise UnusableInputError(f"No label in {directory} is above 2, so the scheme is ambiguous. Set --labels.")
    return LABEL_MAPPINGS[infer_brats_scheme(values, cases[0].labels, read_labels(cases[0].labels).grid.shape)]


def read_label_mapping(directory: Path, *, is_predicted: bool = False) -> LabelMapping | None:
    """Return the label mapping in the dataset.json of `directory`, or None if that file does not exist.

    With `is_predicted`, the values come from nnU-Net's `regions_class_order`, if present.
    """
    if not (path := directory / "dataset.json").exists():
        return None
    mapping: dict[int, Label] = {}
    labels = _read_json_section(directory, "labels")
    if is_predicted and (class_order := json.loads(path.read_bytes()).get("regions_class_order")):
        # nnU-Net writes each region that it predicts as one value.
        labels = dict(zip((name for name, value in labels.items() if value != 0), class_order, strict=False))
    for name, value in labels.items():
        label = Label.CE if name.casefold() == "gtv" else parse_label(name)
        if value != 0 and not (label and isinstance(value, int)):
            raise UnusableInputError(f'The label "{name}" in {path} is not known. Name the labels.')
        mapping |= {int(str(value)): label} if label and value else {}
    return mapping


def write_dataset_json(directory: Path, roles: Iterable[Role], labels: Iterable[Label], case_count: int) -> None:
    """Write nnU-Net's dataset.json to `directory`, with `roles` as channels and `labels` numbered from 1."""
    description = {
        "channel_names": {str(index): role.value for index, role in enumerate(roles)},
        "labels": {"background": 0} | {label.name: value for value, label in enumerate(labels, 1)},
        "numTraining": case_count,
        "file_ending": ".nii.gz",
    }
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "dataset.json").write_text(json.dumps(description, indent=2) + "\n")


def _read_json_section(directory: Path, key: str) -> dict[str, object]:
    try:
        return dict(json.loads((directory / "dataset.json").read_bytes())[key])
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise UnusableInputError(f'{directory} needs a dataset.json with "{key}" in nnU-Net\'s format.') from error


def _insert_unique[Key](paths: dict[Key, Path], key: Key, path: Path, description: str) -> None:
    if paths.setdefault(key, path) != path:
        raise UnusableInputError(f"{paths[key]} and {path} are both {description}. Remove one.")


def _create_case_files(name: str, label_path: Path, images: dict[Role, Path]) -> CaseFiles:
    """Derive the patient from `name`, which in BraTS ends with the visit number."""
    patient = re.sub(r"(?<=^BraTS-...-\d{5})-\d{3}$", "", name)
    return CaseFiles(name, label_path, {role: images[role] for role in SEQUENCES if role in images}, patient)


def _find_raw_cases(directory: Path) -> dict[str, CaseFiles]:
    channel_names = _read_json_section(directory, "channel_names")
    channels = {int(index): parse_role(str(name)) for index, name in channel_names.items()}
    cases = {}
    for path in sorted((directory / "labelsTr").glob("[!.]*.nii*")):
        name, extension, compression = path.name.partition(".nii")
        images: dict[Role, Path] = {}
        for index, role in channels.items():
            if role and (image := directory / "imagesTr" / f"{name}_{index:04}{extension}{compression}").exists():
                _insert_unique(images, role, image, f"{role} of {name}")
        cases[name] = _create_case_files(name, path, images)
    return cases


def _group_case_files(directory: Path, paths: Iterable[Path]) -> dict[str, CaseFiles]:
    labels, images = dict[str, Path](), dict[str, dict[Role, Path]]()
    for path in sorted(paths):
        if match := _FILE_PATTERN.fullmatch(path.name):
            role, is_label_file = parse_role(match["part"]), match["part"].casefold() in _LABEL_SUFFIXES
            file_case = match["case"] if (role or is_label_file) and match["case"] else path.name[: match.end("part")]
            name = file_case if path.parent == directory else path.parent.name
            if role:
                _insert_unique(images.setdefault(name, {}), role, path, f"{role} of {name}")
            elif is_label_file or path.parent == directory:
                _insert_unique(labels, name, path, f"labels of {name}")
    return {name: _create_case_files(name, path, images.get(name, {})) for name, path in labels.items()}


def _apply_case_table(cases: dict[str, CaseFiles], table: Path) -> list[CaseFiles]:
    listed: dict[str, CaseFiles] = {}
    for row in read_table(table, ("case",), ("split", "patient", "made_from"), _COLUMN_ALIASES):
        name, split = row["case"], _SPLIT_ALIASES.get(row["split"].casefold(), row["split"].casefold())
        if split not in ("", "training", "validation"):
            raise UnusableInputError(
                f'{table} gives case {name} the split "{row["split"]}". Write "training" or "validation".'
            )
        if name in listed or name not in cases:
            problem = " twice" if name in listed else ", which has no labels"
            raise UnusableInputError(f"{table} lists case {name}{problem}.")
        patient, sources = row["patient"] or cases[name].patient, tuple(filter(None, row["made_from"].split("|")))
        is_held_out = split == "validation"
        listed[name] = replace(cases[name], patient=patient, is_held_out=is_held_out, source_patients=sources)
    if not listed:
        raise UnusableInputError(f"{table} lists no case. List them, or remove it to use all.")
    held_out_patients = {case.patient for case in listed.values() if case.is_held_out}
    if overlap := held_out_patients & {case.patient for case in listed.values() if not case.is_held_out}:
        raise UnusableInputError(f"{table} has patient {min(overlap)} in training and in validation. Choose one.")
    return list(listed.values())
