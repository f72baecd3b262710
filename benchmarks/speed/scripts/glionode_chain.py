"""glionode_chain MODELS ARGUMENT... runs `glionode ARGUMENT...` on random weights. It prints the pass counts.

Such weights find no brain and no tumour, so once a network has run, a real mask replaces its output.
"""

import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as `main` does, which here comes after torch has loaded

import torch

from node.cli.main import main
from node.models import loading
from node.settings.model_names import OFFLINE_TUMOUR_MODEL
from pipelines.imaging.nifti import read_nifti
from pipelines.imaging.resampling import resample
from pipelines.imaging.volume import Volume
from pipelines.inference.engine import Model, Prediction
from pipelines.inference.runners import ForwardFunction, OpenVinoRunner

passes = Counter[str]()
open_session = OpenVinoRunner.open_session


@contextmanager
def open_counting_session(runner: OpenVinoRunner) -> Iterator[ForwardFunction]:
    def count_passes(batch: torch.Tensor) -> torch.Tensor:
        passes["brain" if batch.shape[1] == 1 else "tumour"] += len(batch)
        return forward(batch)

    with open_session(runner) as forward:
        yield count_passes


class FixedMaskModel(Model):
    def predict_with_confidence(self, images: Sequence[Volume], *, mirroring: bool | None = None) -> Prediction:
        prediction = super().predict_with_confidence(images, mirroring=mirroring)
        if self.manifest.name == OFFLINE_TUMOUR_MODEL:
            return prediction
        labels, reference = prediction.labels, read_nifti(masks / f"{self.manifest.kind}.nii.gz")
        labels.array[:] = 0
        for label in range(1, reference.array.max() + 1):
            labels.array[resample(reference.with_array(reference.array == label), labels.grid).array > 0.5] = label
        return prediction


if __name__ == "__main__":
    masks = Path(sys.argv.pop(1))
    loading.Model, OpenVinoRunner.open_session = FixedMaskModel, open_counting_session
    try:
        main()
    finally:
        print(json.dumps(passes))
