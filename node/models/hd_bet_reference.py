"""A script that runs the hd-bet package's predictor: hd_bet_reference.py DEVICE INPUT_IMAGE OUTPUT_LABELS.

The package reads its weights from ~/hd-bet_params. Only its command line downloads them.
"""

import sys

import numpy as np
import torch

from pipelines.inference.torch_compat import restore_jit_interface

UNDECIDED_LABEL = 2
"""Marks voxels whose brain probability is within `_UNDECIDED_MARGIN` of 0.5: nnU-Net sums its tiles in float16."""
_UNDECIDED_MARGIN = 0.05


def write_reference_labels(device: str, input_path: str, output_path: str) -> None:
    """Segment the image at `input_path` on `device`, and write the labels to `output_path`."""
    restore_jit_interface()
    from HD_BET.hd_bet_prediction import get_hdbet_predictor  # importing it replaces sys.stdout

    predictor = get_hdbet_predictor(use_tta=False, device=torch.device(device))
    predictor.allow_tqdm = False
    reader = predictor.plans_manager.image_reader_writer_class()
    image, properties = reader.read_images([input_path])
    labels, probabilities = predictor.predict_single_npy_array(image, properties, save_or_return_probabilities=True)
    labels[np.abs(probabilities[1] - 0.5) < _UNDECIDED_MARGIN] = UNDECIDED_LABEL
    reader.write_seg(labels, output_path, properties)


if __name__ == "__main__":
    write_reference_labels(*sys.argv[1:])
