"""convert METHOD OUTPUT SERIES_DIRECTORY... prints the conversion time in seconds, excluding imports."""

import sys
import time
from collections.abc import Callable
from pathlib import Path


def create_converter(method: str, output_directory: Path) -> Callable[[list[Path]], object]:
    if method == "dicom2nifti":
        from dicom2nifti import dicom_series_to_nifti

        return lambda directories: [
            dicom_series_to_nifti(item, output_directory / f"{item.name}.nii.gz")["NII_FILE"] for item in directories
        ]

    from pipelines.dicom.directory import read_directory
    from pipelines.dicom.pixels import read_volume
    from pipelines.preprocessing.conversion import convert_series

    def convert(directories: list[Path]) -> object:
        series = [item for directory in directories for item in read_directory(directory).series]
        return (
            convert_series(series, output_directory)
            if method == "files"
            else [read_volume(item.stacks[0]) for item in series]
        )

    return convert


if __name__ == "__main__":
    convert, start = create_converter(sys.argv[1], Path(sys.argv[2])), time.perf_counter()
    convert(list(map(Path, sys.argv[3:])))
    print(time.perf_counter() - start)
