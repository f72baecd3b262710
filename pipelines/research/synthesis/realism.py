"""Comparison of the intensities of synthetic and real lesions."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.stats import wasserstein_distance

from pipelines.imaging.volume import Array
from pipelines.vocabulary import Label, Role

_SAMPLE_SIZE = 2000


class IntensitySamples:
    """A sample of z-scores per label and sequence, of the same size for every case."""

    def __init__(self) -> None:
        self.samples: dict[tuple[Label, Role], list[Array]] = defaultdict(list)

    def add_case(self, z_scores: Mapping[Role, Array], labels: Array) -> None:
        """Sample the images in `z_scores` within each label that has over 50 voxels in `labels`."""
        for label in (label for label in Label if np.count_nonzero(labels == label) > 50):
            for role, image in z_scores.items():
                self.samples[label, role].append(np.random.default_rng(0).choice(image[labels == label], _SAMPLE_SIZE))


def compare_intensities(real: IntensitySamples, synthetic: IntensitySamples) -> list[dict[str, Any]]:
    """Compare `synthetic` with `real` per label and sequence, in standard deviations of the brain.

    The distance between two halves of the real cases is given as a reference value.
    """
    rows = []
    for label, role in sorted(real.samples.keys() & synthetic.samples.keys()):
        actual, expected = synthetic.samples[label, role], real.samples[label, role]
        halves = (np.concatenate(expected[::2]), np.concatenate(expected[1::2])) if len(expected) > 1 else None
        metrics = {
            "real_mean": np.mean(expected),
            "synthetic_mean": np.mean(actual),
            "real_spread": np.std(expected, axis=1).mean(),
            "synthetic_spread": np.std(actual, axis=1).mean(),
            "distance": wasserstein_distance(np.concatenate(actual), np.concatenate(expected)),
            "distance_among_real": halves and wasserstein_distance(*halves),
        }
        rounded = {key: value and round(float(value), 2) for key, value in metrics.items()}
        rows.append({"label": label.name, "sequence": role} | rounded)
    return rows
