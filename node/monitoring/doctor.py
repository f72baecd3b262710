"""Installation checks for `glionode doctor`."""

import errno
import os
import shutil
import socket
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from sqlalchemy import text

from db.database import LATEST_MIGRATION
from node.dicom.sender import probe_destination
from node.dicom.tls import create_server_context
from node.models.loading import load_brain_model, load_tumour_model, run_self_test
from node.settings import ModelSettings
from node.site import Site
from node.stages.priors import retrieval
from pipelines.errors import GlionodeError, SetupError
from pipelines.inference.engine import Model
from pipelines.inference.runners import select_device
from pipelines.preprocessing.brain_extraction import Deepbet


def run_diagnostics(site: Site, on_progress: Callable[[str], None]) -> Iterator[dict[str, Any]]:
    """Yield a row per check of `site`, announcing each to `on_progress`. A failed check does not stop the others."""
    settings, models = site.settings, site.settings.models
    checks: dict[str, Callable[[], str]] = {
        "settings": partial(_check_settings, site),
        "disk": partial(_check_disk, site),
        "database": partial(_check_database, site),
        "device": partial(_check_device, models),
    }
    checks[f"model {models.brain}"] = lambda: _check_model(load_brain_model(models), models)
    for name in models.tumour_models:
        checks[f"model {name}"] = partial(lambda name: _check_model(load_tumour_model(models, name), models), name)
    for destination in settings.destinations:
        checks[f"destination {destination.name}"] = partial(probe_destination, destination, settings.listener.ae_title)
    if settings.archive:
        checks["archive"] = partial(retrieval.probe_archive, site)
    for name, check in checks.items():
        on_progress(f"Checking {name}")
        try:
            yield {"check": name, "ok": True, "detail": check()}
        except (GlionodeError, OSError) as error:
            yield {"check": name, "ok": False, "detail": str(error)}


def _check_settings(site: Site) -> str:
    """Check what the schema cannot: certificate files and the listener's port."""
    settings = site.settings
    for file in filter(None, (settings.web.certificate, settings.web.key)):
        if not os.access(file, os.R_OK):
            raise SetupError(f"{file} cannot be read. Check the path under [web] and its permissions.")
    if settings.listener.tls:
        create_server_context(settings.listener.tls)
    if not site.storage.is_served():
        try:
            host, port = settings.listener.host, settings.listener.port
            socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
        except OSError as error:
            if error.errno != errno.EACCES:  # the systemd unit may permit a port under 1024
                message = f"Cannot listen on {host} port {port}: {error.strerror}. Correct [listener]."
                raise SetupError(message) from error
    settings_by_note = {
        "No destination, so results stay here.": settings.destinations,
        "No archive, so no priors are fetched.": settings.archive,
        "No webhook.": settings.alerts.webhook_url,
    }
    return " ".join(["The settings are valid.", *(note for note, setting in settings_by_note.items() if not setting)])


def _check_disk(site: Site) -> str:
    storage = site.storage
    free_text = f"{shutil.disk_usage(storage.root).free / 1e9:.1f} GB are free in {storage.root}"
    if not storage.has_free_space():
        raise SetupError(f"Only {free_text}, so images are refused. Free disk space.")
    with storage.create_workspace() as workspace:
        try:
            (workspace / "file").touch()
            (workspace / "link").hardlink_to(workspace / "file")
        except OSError as error:
            message = f"{storage.root} does not support hard links: {error.strerror}. Choose another disk."
            raise SetupError(message) from error
    return f"{free_text}. Images are refused below {storage.reserve_bytes / 1e9:.1f} GB."


def _check_database(site: Site) -> str:
    engine = site.database.engine
    with site.database.begin_read() as session:
        if engine.name == "sqlite" and session.scalar(text("PRAGMA quick_check(1)")) != "ok":
            raise SetupError("The database file is damaged. Restore a backup.")
    site.check_database_matches_storage()
    version = ".".join(map(str, engine.dialect.server_version_info or ()))
    return f"{'SQLite' if engine.name == 'sqlite' else 'PostgreSQL'} {version}, in format {LATEST_MIGRATION}."


def _check_device(settings: ModelSettings) -> str:
    device = select_device(settings.device)
    if device.type != "cuda":
        gpu_note = "A GPU is available but unused" if torch.cuda.is_available() else "No GPU was found"
        return f"{torch.get_num_threads()} CPU threads. {gpu_note}."
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    return f"{torch.cuda.get_device_name(device)}, with {free_bytes / 1e9:.0f} of {total_bytes / 1e9:.0f} GB free."


def _check_model(model: Deepbet | Model, settings: ModelSettings) -> str:
    when = "now" if run_self_test(model, settings) else "earlier with these libraries"
    return f"Runs on {model.identity.device}. Passed its self-test {when}."
