from pipelines.research.evaluation.protocols import score_prediction
from pipelines.research.evaluation.statistics import compare_scores, compute_binomial_interval
from tests.support.cases import create_labels


def test_binomial_interval_matches_paper():
    assert [round(100 * limit, 1) for limit in compute_binomial_interval(122, 125)] == [93.2, 99.5]


def test_comparison_excludes_empty_cases():
    exact, shifted, empty = (
        score_prediction(*map(create_labels, specs), "two-label") for specs in (("c5", "c5"), ("c5", "c7"), ("", ""))
    )
    first, second = ({"a": scores, "b": empty, "c": empty} for scores in (exact, shifted))
    rows = {row["region"]: row for row in compare_scores(first, second)}
    assert (rows["CE"]["median_difference"], rows["CE"]["compared"]) == (0.2, 1)
    assert (rows["NE"]["median_difference"], rows["NE"]["signed_rank_p"]) == (None, None)
