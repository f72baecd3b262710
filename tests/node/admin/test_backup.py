import shutil

import pytest

from node.admin.backup import create_backup, restore_backup
from node.review import merges
from pipelines.errors import SetupError, UnusableInputError
from tests.node.conftest import add_radiotherapy_end
from tests.support.environment import run_glionode
from tests.support.stepped import SteppedNode


def test_restore_recovers_all_data_and_resumes_unfinished_tasks(node, pacs, tmp_path, database_url):
    node.run_until_idle(node.scan_visit("2025-01-29", (5, 2, 2), PatientID="TEMP"))
    node.run_until_idle(node.scan_visit("2025-04-23", (5, 2, 2)))
    merges.merge_patients(node.site, ("TEMP", None), ("P1", None), force=False)
    add_radiotherapy_end(node)
    create_backup(node.site, tmp_path / "backup", print)
    uids = {delivery["sop_instance_uid"] for exam in node.run_until_idle() for delivery in exam["deliveries"]}
    node.receive_images(node.scan_visit("2025-06-18", (6, 2, 2)))
    node.take_due_tasks()  # the task is now only in the queue, which is not backed up
    node.receive_images(node.scan_visit("2025-08-13", (6, 2, 2)))
    assert run_glionode("backup", tmp_path / "backup", "--config", node.config).returncode == 0

    (tmp_path / "new").mkdir()
    restored = SteppedNode(tmp_path / "new", pacs.port, top=f'database_url = "{database_url}"')
    with pytest.raises(UnusableInputError, match="backup of another data_dir"):
        create_backup(restored.site, tmp_path / "backup", print)
    restore_backup(restored.site, tmp_path / "backup", print)
    restored.masks = node.masks
    pacs.start()
    restored.attempt_deliveries()
    assert restored.get_volume_fields("suggestion") == [
        "baseline",
        "stable disease",
        "progressive disease",
        "progressive disease",
    ]
    assert (restored.job_count, len(pacs.offered_uids), uids <= set(pacs.offered_uids)) == (2, 8, True)
    create_backup(restored.site, tmp_path / "backup", print)
    assert run_glionode("restore", tmp_path / "backup", "--config", restored.config).returncode == 3


def test_backup_keeps_its_files_when_site_has_lost_files_or_database(node, tmp_path):
    backup, root = tmp_path / "backup", node.site.storage.root
    (backup / "lost+found").mkdir(parents=True)
    node.run_until_idle(node.scan_visit("2025-01-29", (5, 2, 2)))
    create_backup(node.site, backup, print)
    backup_paths = set(backup.rglob("*"))
    (backup / ".interrupted.sqlite").touch()
    min(root.glob("images/*/*")).unlink()
    shutil.rmtree(root / "results")
    with pytest.raises(SetupError, match="3 images and results that the database names are missing"):
        create_backup(node.site, backup, print)
    assert set(backup.rglob("*")) == backup_paths

    database_bytes = (backup / "glionode.sqlite").read_bytes()
    for path in root.glob("glionode.sqlite*"):
        path.unlink()
    assert "the database knows none" in run_glionode("backup", backup, "--config", node.config).stderr
    assert (backup / "glionode.sqlite").read_bytes() == database_bytes
