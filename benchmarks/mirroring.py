"""How far mirroring moves the volumes of `compact` on its validation cases."""

import numpy as np

from node.models.loading import load_tumour_model
from node.settings import ModelSettings
from pipelines.research.cases import Dataset
from pipelines.vocabulary import TUMOUR_LABELS
from tests.support.environment import get_public_data


def main() -> None:
    models = [load_tumour_model(ModelSettings(mirroring=mirroring), "compact") for mirroring in (False, True)]
    changes = {label: [] for label in TUMOUR_LABELS}
    dataset = Dataset.from_directory(get_public_data("glioma"))
    for case in map(dataset.read_case, dataset.validation_cases):
        plain, mirrored = (model.predict(list(case.images.values())).array for model in models)
        for label, ratios in changes.items():
            if (mirrored == label).sum() > 1000:
                ratios.append(abs((plain == label).sum() / (mirrored == label).sum() - 1))
    for label, ratios in changes.items():
        print(f"{label.name} over 1 mL moves by {np.median(ratios):.1%} at the median, {max(ratios):.1%} at most")


if __name__ == "__main__":
    main()
