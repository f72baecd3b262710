"""A complete training run, from a data set to a model directory."""

import json
import os
import re
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from pipelines.errors import UnusableInputError
from pipelines.inference.engine import Model
from pipelines.inference.manifest import MANIFEST_FILE, NAME_PATTERN, Manifest, Member, Region
from pipelines.inference.runners import describe_device, select_device
from pipelines.research.cases import TARGET_LABELS, Case, Dataset
from pipelines.research.labels.datasets import CaseFiles, write_dataset_json
from pipelines.research.options import Architecture, TrainingOptions
from pipelines.research.training import nnunet
from pipelines.research.training.architectures import PRESETS, load_initial_network, write_json, write_network
from pipelines.research.training.fit import Recipe, fit_network
from pipelines.research.training.folds import Fold, create_fold
from pipelines.research.training.scanner import MINIMAL_CHANNELS
from pipelines.research.training.sources import PatchSource
from pipelines.research.training.validation import validate_model
from pipelines.self_test import record_phantom_outputs
from pipelines.vocabulary import Label

LICENCE = "As its training data allow. Weights trained on BraTS are for non-commercial research."
_READER_THREAD_COUNT = 12
_CAVEAT = "made by `glionode train`, and validated only as its training.json says"
# In the order in which regions are written to the label map; later ones overwrite earlier ones.
_REGIONS = {Label.NE: (Label.NE, Label.CE, Label.CORE), Label.CORE: (Label.CE, Label.CORE)}
_REGIONS |= {Label.CE: (Label.CE,), Label.CAVITY: (Label.CAVITY,)}


class TrainingRun:
    """Trains on `data_directory` and writes the model to `directory`. Identical `options` resume an interrupted run."""

    def __init__(
        self, data_directory: Path, directory: Path, options: TrainingOptions, on_progress: Callable[[str], None]
    ) -> None:
        if (directory / MANIFEST_FILE).exists() and not (directory / "unfinished").exists():
            raise UnusableInputError(f"{directory} already holds a trained model. Use another directory.")
        if not re.match(NAME_PATTERN, name := directory.resolve().name):
            raise UnusableInputError(f'"{name}" cannot name a model. Use up to 32 letters, digits, dots and dashes.')
        if "nnunet" in options.architectures and options.minutes:
            raise UnusableInputError("The architecture nnunet does not support --minutes. Use --steps.")
        self._directory, self._work_directory = directory, directory / "unfinished"
        self._options, self._on_progress = options, on_progress
        self._dataset = Dataset.from_directory(data_directory, options.labels)
        self._device = select_device(options.device)
        self._target = options.target or ("gtv" if self._dataset.is_gtv else "two-label")
        self._labels = TARGET_LABELS[self._target]
        available = self._dataset.label_mapping.values()
        if not set(self._labels) <= set(available) or self._dataset.is_gtv != (self._target == "gtv"):
            names = ", ".join(label.name for label in available)
            raise UnusableInputError(f"{data_directory} has the labels {names}, unfit for --target {self._target}.")
        self._cases = {case.name: (self._dataset, case) for case in self._dataset.cases}
        for synthetic in map(Dataset.from_directory, options.synthetic):
            has_invalid_case = any(not case.source_patients or case.name in self._cases for case in synthetic.cases)
            if has_invalid_case or synthetic.roles != self._dataset.roles:
                raise UnusableInputError(
                    "Synthetic cases must come from `synthesize`, with the data set's sequences and unique names."
                )
            self._cases |= {case.name: (synthetic, case) for case in synthetic.cases}
        self._folds = [create_fold([case for _, case in self._cases.values()], name) for name in options.folds]
        self._sources: dict[str, PatchSource] = {}
        self._step_counts: dict[str, int] = {}

    def train_model(self) -> dict[str, Any]:
        """Train, self-test and validate the model, and return the record that is stored as training.json."""
        options, members = self._options, []
        record = {key: value for key, value in asdict(options).items() if key not in ("start", "synthetic", "device")}
        record["target"] = self._target
        record["training_cases"] = sorted({case.name for fold in self._folds for case in fold.training_cases})
        initial_hash = self._initial_model and self._initial_model.identity.weights_sha256
        self._check_resumed_options(record | {"start": initial_hash})
        for architecture in options.architectures:
            subdirectory = architecture if len(options.architectures) > 1 else "."
            network = architecture if architecture in ("mednext", "swin-unetr") else "unet"
            member = Member(name=architecture, folder=subdirectory, network=network, folds=options.folds)
            members.append(member)
            for fold in self._folds:
                if not (self._directory / member.get_checkpoint_path(fold.name)).exists():
                    self._train_fold(architecture, fold, self._directory / subdirectory)
        self._on_progress("Testing the model on the phantom")
        self._create_manifest(members).with_hashes(self._directory).write_json(self._directory)
        record_phantom_outputs(self._directory, self._device)
        record |= {"completed_steps": self._step_counts, "device": describe_device(self._device)}
        record["validation"] = self._validate_cases(self._dataset.validation_cases, ())
        record["cross_validation"] = {
            fold.name: self._validate_cases(fold.validation_cases, [fold.name])
            for fold in self._folds
            if fold.validation_cases
        }
        record["started_from"] = options.start and json.loads((options.start / "training.json").read_bytes())
        write_json(record, self._directory / "training.json")
        shutil.rmtree(self._work_directory)
        return record

    def _check_resumed_options(self, record: dict[str, Any]) -> None:
        self._work_directory.mkdir(parents=True, exist_ok=True)
        if (path := self._work_directory / "run.json").exists() and path.read_text() != json.dumps(record):
            raise UnusableInputError(
                f"{self._directory} holds a run with other cases or options. Repeat those, or use another directory."
            )
        path.write_text(json.dumps(record))

    @cached_property
    def _initial_model(self) -> Model | None:
        if (start := self._options.start) is None:
            return None
        if not (start / "training.json").is_file():
            raise UnusableInputError(f"{start} was not written by `glionode train`, so it cannot be refined.")
        model = Model(start, self._device)
        networks = [(member.network, member.folds) for member in model.manifest.members]
        is_single_compact = self._options.architectures == ("compact",) and self._options.folds == ("all",)
        if networks != [("unet", ("all",))] or not is_single_compact:
            raise UnusableInputError(
                "Only one compact network can be refined, with the fold all: it has seen every fold."
            )
        if set(model.manifest.reported_labels) != set(self._labels):
            raise UnusableInputError(f"{start} has other labels than the target {self._target}.")
        return model

    def _read_case(self, files: CaseFiles) -> Case:
        return self._cases[files.name][0].read_case(files)

    def _load_sources(self, cases: list[CaseFiles]) -> list[PatchSource]:
        def load_source(files: CaseFiles) -> PatchSource:
            case = self._read_case(files).split_core(self._target)
            path = self._work_directory / f"{list(self._cases).index(files.name)}.pt"
            return PatchSource.from_case(case).store_voxels(self._device, path)

        unloaded = [files for files in cases if files.name not in self._sources]
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _READER_THREAD_COUNT)) as executor:
            for files, source in zip(unloaded, executor.map(load_source, unloaded), strict=True):
                self._on_progress(f"Read {files.name}")
                self._sources[files.name] = source
        return [self._sources[files.name] for files in cases]

    def _get_classes(self, architecture: str) -> tuple[Label, ...]:
        """Return the network's classes. compact adds CORE and CAVITY, which its manifest maps to background."""
        if architecture != "compact" or self._target == "gtv":
            return self._labels
        return tuple(Label)[: len(self._initial_model.manifest.labels) if self._initial_model else None]

    def _train_fold(self, architecture: Architecture, fold: Fold, directory: Path) -> None:
        options, roles = self._options, self._dataset.roles
        if architecture == "nnunet":
            all_files = [files for split in self._folds for files in (*split.training_cases, *split.validation_cases)]
            used_cases = {files.name: files for files in all_files}
            cases = (self._read_case(files).select_target_labels(self._target) for files in used_cases.values())
            nnunet.write_raw_dataset(cases, self._labels, self._work_directory)
            nnunet.train_fold(fold, options, self._device, self._work_directory, directory, self._on_progress)
            return
        preset, classes = PRESETS[architecture, options.size], self._get_classes(architecture)
        schedule = preset.gpu_schedule if self._device.type == "cuda" else preset.cpu_schedule
        torch.manual_seed(options.seed)
        sources = self._load_sources(fold.training_cases)
        checkpoint = self._work_directory / f"{architecture}-{fold.name}.pth"
        if self._initial_model and options.start:
            member = self._initial_model.manifest.members[0]
            network, preset = load_initial_network(options.start, member, preset, sources)
        else:
            network = preset.build_network(len(roles), len(classes) + 1)
        recipe = Recipe(
            classes=classes,
            steps=options.steps if options.minutes else options.steps or schedule.steps,
            seconds=options.minutes and options.minutes * 60,
            seed=options.seed,
            batches=schedule.batches,
            learning_rate=options.learning_rate or preset.learning_rate / (10 if self._initial_model else 1),
            surgery=options.surgery,
            is_refining=self._initial_model is not None,
            is_compiled=schedule.is_compiled,
        )

        def report_progress(step: int, progress: float, loss: float) -> None:
            self._on_progress(f"{architecture} fold {fold.name}: step {step} ({progress:.0%}), loss {loss:.3f}")

        step_count = fit_network(network, sources, recipe, checkpoint, self._device, report_progress)
        self._step_counts[f"{architecture}/{fold.name}"] = step_count
        write_dataset_json(directory, roles, classes, len(sources))
        write_network(network, preset, len(roles), directory, fold.name)

    def _create_manifest(self, members: list[Member]) -> Manifest:
        values = {label: value for value, label in enumerate(self._labels, 1)}
        regions = [
            Region(name=label.name, values=frozenset(filter(None, map(values.get, parts))), paints=values[label])
            for label, parts in _REGIONS.items()
            if label in values and len(members) > 1
        ]
        # Without regions, every output of the network needs a mapping.
        classes = self._labels if regions else self._get_classes(members[0].name)
        drops_sequences = self._target != "gtv" and "nnunet" not in self._options.architectures
        return Manifest(
            name=self._directory.resolve().name,
            channels=self._dataset.roles,
            minimal_channels=MINIMAL_CHANNELS if drops_sequences else (),
            labels={value: label if label in values else 0 for value, label in enumerate(classes, 1)},
            interpolation="linear" if "nnunet" in self._options.architectures else "lanczos",
            stripped=self._target != "gtv",
            members=tuple(members),
            regions=tuple(regions),
            caveat=self._initial_model.manifest.caveat if self._initial_model else _CAVEAT,
            licence=LICENCE,
        )

    def _validate_cases(self, cases: list[CaseFiles], folds: list[str] | tuple[()]) -> dict[str, Any] | None:
        if not cases:
            return None
        self._on_progress(f"Validating on {len(cases)} cases")
        return validate_model(Model(self._directory, self._device, folds=folds), map(self._read_case, cases))
