"""Validation of a model on cases that it was not trained on."""

from collections.abc import Iterable
from statistics import median
from typing import Any

from pipelines.inference.engine import Model
from pipelines.research.cases import Case
from pipelines.research.evaluation.protocols import score_prediction

_SCORE_KEYS = {"dice": "dice", "ml": "prediction_ml", "reference_ml": "reference_ml"}


def validate_model(model: Model, cases: Iterable[Case]) -> dict[str, Any]:
    """Score `model` against the labels of `cases`, as `evaluate --protocol two-label` does."""
    rows: list[dict[str, Any]] = []
    for case in cases:
        prediction = model.predict([case.images[role] for role in model.manifest.channels])
        row: dict[str, Any] = {"case": case.name}
        for region, scores in score_prediction(case.labels, prediction, "two-label").items():
            row |= {f"{region.lower()}_{suffix}": round(scores[key], 3) for suffix, key in _SCORE_KEYS.items()}
        rows.append(row)
    dices = {
        "median_ne_dice": [row["ne_dice"] for row in rows if row["ne_reference_ml"]],
        "median_ce_dice_over_1_ml": [row["ce_dice"] for row in rows if row["ce_reference_ml"] > 1],
    }
    return {name: round(median(values), 3) if values else None for name, values in dices.items()} | {"cases": rows}
