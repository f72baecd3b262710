"""Pins the public names that are derived from Python declarations. Help texts and descriptions are not pinned."""

import json
from enum import EnumType
from typing import get_args

import typer

from db import states
from node.cli.main import app
from node.settings import Settings
from node.web.app import create_app
from pipelines.inference.manifest import Manifest
from pipelines.measurement.lesion_types import LesionStatus
from pipelines.quality.alternatives import Alternative
from pipelines.quality.findings import FindingCode, Severity
from pipelines.response.rules import Category, Certainty
from pipelines.response.visits import Diagnosis, Disease, EventKind
from pipelines.vocabulary import Label, Role


def describe_parameter(parameter):
    name = " ".join([*parameter.opts, *parameter.secondary_opts])
    annotation = parameter.type_descriptor.annotation
    choices = "|".join(map(str, annotation if isinstance(annotation, EnumType) else get_args(annotation)))
    traits = ["required"] * parameter.required + ["repeatable"] * parameter.multiple
    return f"{name}: {choices or annotation.__name__} = {parameter.default} {' '.join(traits)}".strip()


def describe_commands(command, path):
    commands = {path: list(map(describe_parameter, command.params))}
    for name, subcommand in getattr(command, "commands", {}).items():
        commands |= describe_commands(subcommand, f"{path} {name}")
    return commands


def flatten_schema(schema, definitions, path=""):
    """Return the constraints of each key by its dotted path, without the names of the Python classes."""
    schema = definitions.get(schema.get("$ref", "").rpartition("/")[2], {}) | schema
    constraints = {
        key: value
        for key, value in schema.items()
        if key in ("type", "enum", "minimum", "maximum", "exclusiveMinimum", "required")
        or (key == "default" and not isinstance(value, dict))
    }
    keys = {path: [" ".join(f"{key}={value}" for key, value in sorted(constraints.items()))] if constraints else []}
    children = [(f"{path}.{name}".lstrip("."), child) for name, child in schema.get("properties", {}).items()]
    children += [(path, child) for child in schema.get("anyOf", ())]
    children += [(f"{path}[]", schema["items"])] if "items" in schema else []
    for child_path, child in children:
        for key, lines in flatten_schema(child, definitions, child_path).items():
            keys[key] = keys.get(key, []) + lines
    return keys


def describe_model(model):
    schema = model.model_json_schema()
    return {key: "; ".join(lines) for key, lines in flatten_schema(schema, schema["$defs"]).items()}


def remove_descriptions(value):
    if isinstance(value, dict):
        return {
            key: remove_descriptions(item)
            for key, item in value.items()
            if not (key in ("description", "summary") and isinstance(item, str))
        }
    return list(map(remove_descriptions, value)) if isinstance(value, list) else value


def test_commands_and_options_match_snapshot(assert_snapshot):
    assert_snapshot("commands", describe_commands(typer.main.get_command(app), "glionode"))


def test_configuration_keys_match_snapshot(assert_snapshot):
    assert_snapshot("configuration", describe_model(Settings))


def test_model_manifest_keys_match_snapshot(assert_snapshot):
    assert_snapshot("manifest", describe_model(Manifest))


def test_openapi_document_matches_snapshot(assert_snapshot):
    document = remove_descriptions(create_app(None).openapi())
    parts = {
        f"{method} {path}": part for path, methods in document["paths"].items() for method, part in methods.items()
    }
    parts |= {f"{kind} {name}": part for kind, named in document["components"].items() for name, part in named.items()}
    assert_snapshot(
        "openapi", {name: json.dumps(part, sort_keys=True).replace('"', "'") for name, part in parts.items()}
    )


def test_enum_values_match_snapshot(assert_snapshot):
    enums = {
        "alternative": Alternative,
        "delivery state": states.DeliveryState,
        "diagnosis": Diagnosis,
        "disease": Disease,
        "event": EventKind,
        "exam state": states.ExamState,
        "fetch state": states.FetchState,
        "finding code": FindingCode,
        "instance state": states.InstanceState,
        "review state": states.ReviewState,
        "role": Role,
        "severity": Severity,
        "user role": states.UserRole,
    }
    assert_snapshot("enums", {name: sorted(member.value for member in enum) for name, enum in enums.items()})


def test_enum_member_names_in_sr_codes_and_field_names_match_snapshot(assert_snapshot):
    enums = {"category": Category, "certainty": Certainty, "label": Label, "lesion status": LesionStatus}
    names = {title: {member.name: member.value for member in enum} for title, enum in enums.items()}
    assert_snapshot("enum_names", names)
