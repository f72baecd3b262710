"""Summary statistics of the scores of many cases."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import stats

from pipelines.research.evaluation.protocols import Scores

_ENHANCING_REGIONS = ("CE", "ET")
_CAVITY_LIMITS_ML = (0.1, 1)


def compute_median_interval(values: Sequence[float]) -> list[float]:
    """Return the 95 % percentile bootstrap interval of the median of `values`. The seed is fixed."""
    medians = np.median(np.random.default_rng(0).choice(values, (5000, len(values))), axis=1)
    return [round(float(limit), 4) for limit in np.quantile(medians, [0.025, 0.975])]


def compute_binomial_interval(successes: int, trials: int) -> list[float]:
    """Return the 95 % Clopper-Pearson interval of the proportion of `successes` in `trials`."""
    return [round(float(limit), 4) for limit in stats.binomtest(successes, trials).proportion_ci(method="exact")]


def group_scores(cases: Mapping[str, Scores]) -> dict[str, dict[str, dict[str, Any]]]:
    """Return the scores of `cases` by region, then by case.

    Enhancing tumour is also stratified at 1 mL, below which Dice is mostly noise.
    """
    groups: dict[str, dict[str, dict[str, Any]]] = {}
    for region in next(iter(cases.values())):
        groups[region] = rows = {case: scores[region] for case, scores in cases.items()}
        if region in _ENHANCING_REGIONS:
            groups[f"{region} over 1 mL"] = {case: row for case, row in rows.items() if row["reference_ml"] > 1}
            groups[f"{region} up to 1 mL"] = {case: row for case, row in rows.items() if row["reference_ml"] <= 1}
    return {name: rows for name, rows in groups.items() if rows}


def summarise_scores(cases: Mapping[str, Scores]) -> list[dict[str, Any]]:
    """Return one row of means, medians and intervals for each region of `cases`.

    A case whose region is empty is included in the means, as in BraTS, and excluded from the medians.
    """
    summary = []
    for name, rows in group_scores(cases).items():
        scored = [row for row in rows.values() if not row["is_empty"]]
        summary_row: dict[str, Any] = {"region": name, "cases": len(rows), "empty": len(rows) - len(scored)}
        summary_row["without_hd95"] = sum(row["hd95"] is None for row in scored)
        for metric in ("dice", "hd95", "error_ml"):
            all_values = [row[metric] for row in rows.values() if row[metric] is not None]
            values = [row[metric] for row in scored if row[metric] is not None]
            summary_row[f"mean_{metric}"] = round(float(np.mean(all_values)), 4) if all_values else None
            summary_row[f"median_{metric}"] = round(float(np.median(values)), 4) if values else None
            interval = compute_median_interval(values) if values else (None, None)
            summary_row[f"median_{metric}_low"], summary_row[f"median_{metric}_high"] = interval
        summary.append(summary_row)
    return summary


def compare_scores(first: Mapping[str, Scores], second: Mapping[str, Scores]) -> list[dict[str, Any]]:
    """Compare the Dice of `first` and `second` per region, over the cases that are not empty in both.

    The two-label paper uses the rank-sum test. The signed-rank test also exploits the pairing of cases.
    """
    comparisons: list[dict[str, Any]] = []
    for (name, first_rows), second_rows in zip(group_scores(first).items(), group_scores(second).values(), strict=True):
        cases = [case for case in first_rows if not (first_rows[case]["is_empty"] and second_rows[case]["is_empty"])]
        dice_a, dice_b = (np.array([rows[case]["dice"] for case in cases]) for rows in (first_rows, second_rows))
        differs, p_if_equal = bool((dice_a != dice_b).any()), 1.0 if cases else None
        row: dict[str, Any] = {"region": name, "compared": len(cases)}
        row["median_difference"] = round(float(np.median(dice_a - dice_b)), 4) if cases else None
        for key, run_test in (("rank_sum_p", stats.mannwhitneyu), ("signed_rank_p", stats.wilcoxon)):
            row[key] = round(float(run_test(dice_a, dice_b).pvalue), 4) if differs else p_if_equal
        comparisons.append(row)
    return comparisons


def summarise_cavities(cavities: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    """Return how many of `cavities` hold over 0.1 mL and over 1 mL of tumour labels, with intervals."""
    labelled_ml = [cavity["labelled_ml"] for cavity in cavities]
    summary: dict[str, Any] = {"cavities": len(cavities), "most_labelled_ml": max(labelled_ml, default=None)}
    for limit in _CAVITY_LIMITS_ML if cavities else ():
        count = sum(volume_ml > limit for volume_ml in labelled_ml)
        interval = compute_binomial_interval(count, len(cavities))
        summary[f"over_{limit:g}_ml"] = {"count": count, "share_interval": interval}
    return summary
