import os

from node.admin.orphaned_files import remove_orphaned_files


def test_orphan_removal_deletes_only_old_unreferenced_files(node):
    storage = node.site.storage
    node.run_until_idle(node.scan_visit("2025-01-29", (5, 2, 2)))
    referenced = set(storage.results.iterdir())
    with storage.create_workspace() as workspace:
        storage.publish_workspace(workspace)
    (storage.temp_directory / "killed-job").mkdir()
    (unknown := storage.results / "from-newer-database").mkdir()
    assert remove_orphaned_files(node.site) == 2
    for path in storage.temp_directory.iterdir():
        os.utime(path, (0, 0))
    assert remove_orphaned_files(node.site) == 0
    assert (set(storage.results.iterdir()), list(storage.temp_directory.iterdir())) == ({*referenced, unknown}, [])
