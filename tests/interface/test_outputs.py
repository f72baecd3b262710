"""Pins the fields and codes that a node writes for a patient with three exams."""

import json

import pyarrow.parquet

from node.monitoring.metrics import render_metrics
from tests.node.conftest import add_radiotherapy_end
from tests.support.environment import invoke_cli


def list_fields(value, path=""):
    """Return the dotted path of each leaf of the JSON `value`."""
    if isinstance(value, dict) and value:
        return {field for key, item in value.items() for field in list_fields(item, f"{path}.{key}".lstrip("."))}
    if isinstance(value, list) and value:
        return {field for item in value for field in list_fields(item, f"{path}[]")}
    return {path}


def list_codes(dataset):
    items = (item for element in dataset.iterall() if element.VR == "SQ" for item in element.value)
    return {
        f"{item.CodingSchemeDesignator} {item.CodeValue} {item.CodeMeaning}" for item in items if "CodeValue" in item
    }


def test_json_fields_csv_columns_and_dicom_codes_match_snapshots(make_node, pacs, tmp_path, assert_snapshot):
    def run_command(*arguments):
        return invoke_cli(*arguments, "--config", node.config).stdout

    pacs.start()
    node = make_node()
    node.run_until_idle(node.scan_visit("2025-01-29", (5, 2, 2)))
    add_radiotherapy_end(node)
    node.run_until_idle(node.scan_visit("2025-04-23", (4, 2, 2)))
    node.run_until_idle(node.scan_visit("2025-07-16", (6, 2, 2), (4, 12, 17)))
    node.attempt_deliveries()

    json_commands = ("volumes P1", "status", "export", "export --rows lesions", "events list P1", "audit")
    documents = {command: json.loads(run_command(*command.split(), "--json")) for command in json_commands}
    documents["result.json"] = json.loads(next(node.site.storage.results.glob("*/result.json")).read_text())
    assert_snapshot("json_fields", {name: sorted(list_fields(document)) for name, document in documents.items()})

    csv_commands = ("volumes P1 --csv", "export", "export --rows lesions")
    columns = {command: run_command(*command.split()).splitlines()[0].split(",") for command in csv_commands}
    run_command("export", "--out", tmp_path / "cohort.parquet")
    columns["parquet"] = [
        f"{field.name}: {field.type}" for field in pyarrow.parquet.read_schema(tmp_path / "cohort.parquet")
    ]
    assert_snapshot("table_columns", columns)

    codes = {"SEG": set(), "SR": set()}
    for dataset in pacs.stored:
        codes[dataset.Modality] |= list_codes(dataset)
    assert_snapshot("dicom_codes", {modality: sorted(values) for modality, values in codes.items()})

    metric_types = (
        line.split(maxsplit=2)[2] for line in render_metrics(node.site).decode().splitlines() if "TYPE glio" in line
    )
    assert_snapshot("metrics", sorted(metric_types))
