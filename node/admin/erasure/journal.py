"""The journal that lets an interrupted erasure resume after the patient's rows have been deleted."""

import hashlib
import json
from collections.abc import Collection

from node.storage import Storage, replace_atomically, sync_path


class ErasureJournal:
    """A file that exists until the erasure completes. It contains no ID, and its name is a salted hash of the ID."""

    def __init__(self, storage: Storage, patient_id: str) -> None:
        digest = hashlib.sha256(f"{storage.get_site_id()}\n{patient_id}".encode()).hexdigest()
        self._path = storage.root / f"erasure-{digest}.json"
        self.is_resumed = self._path.exists()
        content = json.loads(self._path.read_text()) if self.is_resumed else {}
        self.hashes: set[str] = set(content.get("hashes", ()))
        """The objects to delete. Once its file is deleted, nothing else links a set-aside object to the patient."""
        self.workspace_names: set[str] = set(content.get("workspace_names", ()))
        """The workspaces of jobs that may still write files of the patient."""

    def record_progress(self, hashes: Collection[str] = (), workspace_names: Collection[str] = ()) -> None:
        """Add `hashes` and `workspace_names` to the journal, and write it to disk."""
        self.hashes.update(hashes)
        self.workspace_names.update(workspace_names)
        content = {"hashes": sorted(self.hashes), "workspace_names": sorted(self.workspace_names)}
        with replace_atomically(self._path) as temporary_path:
            temporary_path.write_text(json.dumps(content))
            sync_path(temporary_path)
        sync_path(self._path.parent)

    def delete_file(self) -> None:
        """Delete the journal, which marks the erasure as complete."""
        self._path.unlink(missing_ok=True)
