import re

from db.states import ExamState
from node.cli.main import app
from node.records.state_machine import TRANSITIONS
from node.settings import Settings
from tests.support.environment import ROOT

PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md"), *(ROOT / "pipelines").rglob("*.md")]


def list_anchors(page):
    titles = re.findall(r"(?m)^#+ (.+)$", page.read_text())
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_docs_have_no_broken_links():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_docs_describe_every_setting_and_command():
    schema = Settings.model_json_schema()
    keys = {key for table in (schema, *schema["$defs"].values()) for key in table.get("properties", ())}
    text = (ROOT / "docs" / "configuration.md").read_text()
    assert [key for key in keys if not re.search(rf"[`\[]{key}\b|\b{key} =", text)] == []
    text = (ROOT / "docs" / "commands.md").read_text()
    assert [
        command.name for command in (*app.registered_commands, *app.registered_groups) if command.name not in text
    ] == []


def test_state_diagram_shows_every_state_and_only_allowed_transitions():
    edges = set(re.findall(r"(?m)^ +(\w+) --> (\w+)", (ROOT / "docs" / "node.md").read_text()))
    allowed = {(source, target) for sources, target in TRANSITIONS.values() for source in sources}
    assert edges <= allowed
    assert {target for _, target in edges} == set(ExamState)
