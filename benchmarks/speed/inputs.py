"""The benchmark inputs, each created on first use. All images come from the UPENN study."""

import os
import tarfile
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path

import numpy as np

from benchmarks.speed.cohort import create_synthetic_site
from benchmarks.speed.tables import Row
from node.demo.scanner import PROTOCOL, create_mr_images, create_study_tags
from node.settings import CONFIG_FILENAME
from pipelines.dicom.directory import list_dicom_files, read_directory
from pipelines.dicom.pixels import read_volume
from pipelines.dicom.series import Stack
from pipelines.identification.exams import get_single_exam
from pipelines.imaging.resampling import resample_averaged
from pipelines.imaging.volume import AXIAL_LPS, Grid
from pipelines.vocabulary import SEQUENCES, Role
from tests.support.environment import get_public_data
from tests.support.images import save_images


@dataclass(frozen=True)
class Sample:
    name: str
    directory: Path

    @cached_property
    def files(self) -> list[Path]:
        return list_dicom_files(self.directory)

    @cached_property
    def row(self) -> Row:
        megabytes = round(sum(path.stat().st_size for path in self.files) / 1e6)
        return {"Input": self.name, "Files": len(self.files), "MB": megabytes}


@dataclass(frozen=True)
class Inputs:
    directory: Path
    device: str

    @cached_property
    def upenn(self) -> Sample:
        with tarfile.open(get_public_data("upenn-gbm-00001.tar.xz")) as archive:
            archive.extractall(self.directory / "upenn", filter="data")
        return _create_synced_sample("UPENN", self.directory / "upenn")

    @cached_property
    def stacks(self) -> dict[Role, Stack]:
        return get_single_exam(read_directory(self.upenn.directory).series).get_checked_stacks()

    @property
    def series_directories(self) -> list[Path]:
        """The directories of UPENN's T1, T1Gd, T2 and FLAIR."""
        return [self.stacks[role].frames[0].path.parent for role in SEQUENCES]

    @cached_property
    def exams(self) -> list[Sample]:
        """One patient each, from small to large."""
        small = self._create_resampled_exam("2D, 22 slices", (22, 256, 256), (6.5, 0.9, 0.9))
        return [small, self.upenn, self._create_resampled_exam("512x512x176", (176, 512, 512), (1, 0.47, 0.47))]

    @cached_property
    def tenfold(self) -> Sample:
        """UPENN under ten other patient IDs and UID roots, in a directory each."""
        for number in range(10):
            (directory := self.directory / "tenfold" / str(number)).mkdir(parents=True)
            for index, path in enumerate(self.upenn.files):
                content = path.read_bytes().replace(b"UPENN-GBM-00001", b"UPENN-GBM-0010%d" % number)
                (directory / f"{index:04}.dcm").write_bytes(
                    content.replace(b".14519.5.2.1.", b".14519.5.3.%d." % number)
                )
        return _create_synced_sample("UPENN, ten times", self.directory / "tenfold")

    def get_cohort_config(self, exams: int) -> Path:
        """Return the configuration file of a site with `exams` exams."""
        directory = self.directory / f"cohort-{exams}"
        return directory / CONFIG_FILENAME if directory.exists() else create_synthetic_site(directory, exams)

    def _create_resampled_exam(self, name: str, shape: tuple[int, ...], spacing_mm: tuple[float, ...]) -> Sample:
        """All four sequences as axial series of one size, centred where the FLAIR was planned."""
        steps, directory = AXIAL_LPS * spacing_mm, self.directory / "x".join(map(str, shape))
        grid = Grid.from_steps(shape, steps, self.stacks[Role.FLAIR].grid.centre - steps @ (np.array(shape) - 1) / 2)
        study = create_study_tags(datetime(2024, 1, 1, 9)) | {"PatientID": directory.name}
        for number, (role, protocol) in enumerate(PROTOCOL.items(), 1):
            image = resample_averaged(read_volume(self.stacks[role]), grid, step_mm=1.5)
            save_images(create_mr_images(image, study | protocol | {"SeriesNumber": number}), directory)
        return _create_synced_sample(name, directory)


def _create_synced_sample(name: str, directory: Path) -> Sample:
    os.sync()  # or the first program that syncs would wait for these files
    return Sample(name, directory)
