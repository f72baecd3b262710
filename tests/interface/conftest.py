import json
from pathlib import Path

import pytest

from tests.node.conftest import make_node  # noqa: F401

SNAPSHOTS = Path(__file__).with_name("snapshots")


@pytest.fixture
def assert_snapshot(pytestconfig):
    """Compare a JSON value with `snapshots/NAME.json`. `--update-snapshots` rewrites that file first."""

    def compare(name, value):
        path, text = SNAPSHOTS / f"{name}.json", json.dumps(value, indent=1, sort_keys=True, default=str) + "\n"
        if pytestconfig.getoption("update_snapshots"):
            path.write_text(text)
        assert text == path.read_text()

    return compare
