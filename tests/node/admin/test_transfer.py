import pytest

from node.admin.transfer import move_database
from pipelines.errors import SetupError, UnusableInputError
from tests.support.environment import run_glionode
from tests.support.stepped import SteppedNode


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_move_database_keeps_results_and_queued_tasks(node, pacs, tmp_path, database_url):
    node.run_until_idle(node.scan_visit("2025-01-29", (5, 2, 2)))
    node.receive_images(node.scan_visit("2025-04-23", (6, 2, 2)))
    node.take_due_tasks()
    node.site.database.engine.dispose()
    with pytest.raises(UnusableInputError, match="Set database_url"):
        move_database(node.site)
    moved = SteppedNode(tmp_path, pacs.port, top=f'database_url = "{database_url}"')
    with pytest.raises(SetupError, match="run `glionode move-database`"):
        moved.site.check_database_matches_storage()
    assert run_glionode("move-database", "--config", moved.config).returncode == 0
    moved.masks = node.masks
    pacs.start()
    moved.attempt_deliveries()
    assert (moved.get_volume_fields("ce_ml"), moved.job_count, len(pacs.offered_uids)) == ([3.375, 5.832], 1, 4)
    assert list(moved.site.storage.root.glob("*.sqlite*")) == []
