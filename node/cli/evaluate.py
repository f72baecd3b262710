"""The command that scores predictions."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from node.cli.console import AsJson, print_json, print_message, print_table, show_progress
from node.cli.models import split_list
from node.outputs.tables import read_column_names, write_csv
from pipelines.research.labels.schemes import LabelScheme

if TYPE_CHECKING:
    from pipelines.research.evaluation.evaluator import EvaluationResult

LabelsOption = Annotated[
    LabelScheme | None,
    typer.Option(case_sensitive=False, help="The label scheme. [default: by dataset.json or protocol]"),
]
_PRINTED_COLUMNS = (
    "size_mm3",
    "region",
    "cases",
    "empty",
    "median_dice",
    "median_dice_low",
    "median_dice_high",
    "mean_dice",
    "median_hd95",
    "mean_hd95",
    "without_hd95",
    "median_error_ml",
)


def evaluate(
    reference: Annotated[Path, typer.Argument(exists=True, help="A label map, or a directory of cases.")],
    prediction: Annotated[Path, typer.Argument(exists=True, help="A label map, or a directory with one per case.")],
    protocol: Annotated[
        Literal["two-label", "brats2024", "meningioma"], typer.Option(case_sensitive=False)
    ] = "two-label",
    against: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="A second model's predictions, to compare.")
    ] = None,
    sweep: Annotated[str, typer.Option(help="Rescore without components under these mm3, as in 10,50,100.")] = "",
    out: Annotated[
        Path | None, typer.Option(file_okay=False, help="A directory for tables, box plots and cavities.")
    ] = None,
    all_cases: Annotated[bool, typer.Option("--all-cases", help="Also score the training split.")] = False,
    reference_labels: LabelsOption = None,
    prediction_labels: LabelsOption = None,
    as_json: AsJson = False,
) -> None:
    """Score predicted labels: Dice, HD95 in mm and volume error.

    Example: glionode evaluate reference/ predicted/ --protocol brats2024 --out scores/
    """
    from pipelines.research.evaluation.evaluator import Evaluator

    if reference.is_dir() != prediction.is_dir() or (not reference.is_dir() and (against or sweep or out)):
        raise typer.BadParameter("Give two files, or two directories. --against, --sweep and --out need directories.")
    if not all(size.isdecimal() for size in split_list(sweep)):
        raise typer.BadParameter("Write whole numbers of mm3, as in 10,50,100.", param_hint="--sweep")
    evaluator = Evaluator(protocol, reference_labels, prediction_labels, all_cases)
    if not reference.is_dir():
        scores = evaluator.evaluate_files(reference, prediction)
        print_json(scores) if as_json else _print_rows([{"region": region} | row for region, row in scores.items()])
        return
    directories = [prediction, *filter(None, [against])]
    if out and out.exists():
        _check_output_directory(out, [reference, *directories])
    with show_progress() as on_progress:
        sizes_mm3 = sorted(set(map(int, split_list(sweep))))
        results = evaluator.evaluate_directories(reference, directories, sizes_mm3, out, on_progress, print_message)
    report = _build_report(results)
    if out:
        _write_report(report, dict(zip(map(str, directories), results, strict=False)), out)
    if as_json:
        print_json(report)
        return
    for title in ("summary", "against", "comparison", "sweep"):
        if rows := report.get(title):
            print(f"\n{title.capitalize()}")
            columns = [key for key in _PRINTED_COLUMNS if key in rows[0]] if "cases" in rows[0] else rows[0]
            _print_rows([{key: row[key] for key in columns} for row in rows])
    for title in ("cavities", "against_cavities"):
        if (summary := report.get(title)) and summary["cavities"]:
            over_1_ml = summary["over_1_ml"]
            interval = "{:.1%} to {:.1%}".format(*over_1_ml["share_interval"])
            print(
                f"\n{title.replace('_', ', ').capitalize()}: "
                f"{over_1_ml['count']} of {summary['cavities']} hold over 1 mL of tumour labels ({interval})."
            )


def _check_output_directory(directory: Path, inputs: list[Path]) -> None:
    """Reject a `directory` where the scores' cases.csv would replace a data set's case table, or be read as one."""
    from pipelines.research.labels.datasets import find_case_table

    table = find_case_table(directory)
    is_input = any(map(directory.samefile, inputs))
    if is_input or (table and read_column_names(table)[:3] != ["prediction", "case", "region"]):
        raise typer.BadParameter("It holds a data set or its list of cases. Choose another.", param_hint="--out")


def _print_rows(rows: list[dict[str, Any]]) -> None:
    formatted = [
        {key: f"{value:.3f}" if isinstance(value, float) else value for key, value in row.items()} for row in rows
    ]
    print_table(formatted, {key: key.replace("_", " ") for key in rows[0]})


def _build_report(results: list[EvaluationResult]) -> dict[str, Any]:
    from pipelines.research.evaluation.statistics import compare_scores, summarise_cavities, summarise_scores

    first, *alternatives = results
    report: dict[str, Any] = {"summary": summarise_scores(first.cases), "cavities": summarise_cavities(first.cavities)}
    report["sweep"] = [
        {"size_mm3": size} | row for size, cases in first.cases_by_threshold.items() for row in summarise_scores(cases)
    ]
    for second in alternatives:
        report |= {"against": summarise_scores(second.cases), "against_cavities": summarise_cavities(second.cavities)}
        report["comparison"] = compare_scores(first.cases, second.cases)
    return report | {"cases": first.cases}


def _write_report(report: dict[str, Any], results: dict[str, EvaluationResult], directory: Path) -> None:
    from pipelines.plotting.box_plots import draw_box_plots
    from pipelines.research.evaluation.statistics import group_scores

    tables = {name: report.get(name) for name in ("summary", "against", "comparison", "sweep")}
    tables["cavities"] = [{"prediction": name} | row for name, result in results.items() for row in result.cavities]
    tables["cases"] = [
        {"prediction": name, "case": case, "region": region} | row
        for name, result in results.items()
        for case, scores in result.cases.items()
        for region, row in scores.items()
    ]
    directory.mkdir(parents=True, exist_ok=True)
    for name, rows in ((name, rows) for name, rows in tables.items() if rows):
        with (directory / f"{name}.csv").open("w", encoding="utf-8") as file:
            write_csv(rows, rows[0], file)
    dices = {
        name: {
            group: [row["dice"] for row in rows.values() if not row["is_empty"]]
            for group, rows in group_scores(result.cases).items()
        }
        for name, result in results.items()
    }
    draw_box_plots(dices).savefig(directory / "dice.png", dpi=150)
