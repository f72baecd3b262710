"""Removal of the files of killed processes. None of them was acknowledged, and no row references them."""

import shutil
import time
from contextlib import suppress

from sqlalchemy import select, union_all
from sqlalchemy.orm import Session

from db.tables import Output, Proposal, Result
from node.site import Site
from node.storage import PUBLISHED_SUFFIX

_WRITE_TIMEOUT_S, _PUBLISH_TIMEOUT_S = 86400, 600


def remove_orphaned_files(site: Site) -> int:
    """Delete the orphaned files of `site`. Return how many remain because a live process may still own them."""
    recent, published = set(), {}
    for path in site.storage.temp_directory.iterdir():
        with suppress(FileNotFoundError):
            age_s = time.time() - path.stat().st_mtime
            if path.suffix == PUBLISHED_SUFFIX:
                published[path.stem] = path, age_s
            elif age_s > _WRITE_TIMEOUT_S:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            else:
                recent.add(path.name)
    with site.database.begin_read() as session:
        referenced = list_referenced_directories(session) if published else set()
    for name, (marker, age_s) in published.items():
        if name not in referenced and (site.storage.results / name).exists():
            if age_s <= _PUBLISH_TIMEOUT_S:
                recent.add(name)
                continue
            site.storage.delete_result_directories([name])
        marker.unlink(missing_ok=True)
    return len(recent)


def list_referenced_directories(session: Session) -> set[str]:
    """Return the names of the directories that results, outputs and proposals reference."""
    return set(session.scalars(union_all(*(select(table.directory) for table in (Result, Output, Proposal)))))
