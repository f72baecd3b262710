"""The child process that holds the models. It keeps the listener responsive, and it can be killed."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from db.documents import ResultSummary
from node.logs import configure_logging, log_failure
from node.settings import ModelSettings
from node.settings.model_names import OFFLINE_TUMOUR_MODEL
from node.stages.processing.jobs import (
    RemeasurementJob,
    RemeasurementOutput,
    SegmentationJob,
    run_remeasurement_job,
    run_segmentation_job,
)
from node.storage import is_disk_full
from pipelines.errors import GlionodeError, SetupError, TryAgainError
from pipelines.provenance import ModelIdentity

logger = logging.getLogger(__name__)

_MIN_LOAD_TIMEOUT_S = 900


class ModelProcess:
    """Runs one job at a time. A child that has died or been killed is replaced for the next job."""

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self._closed_event, self._job_lock = threading.Event(), threading.Lock()
        self._load_error: SetupError | None = None
        self.fingerprints = self.device = ""

    def __enter__(self) -> Self:
        self._start_child()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed_event.set()
        self._child.kill()

    def segment(self, job: SegmentationJob) -> ResultSummary:
        """Run `job` in the child process. Raise TryAgainError if that dies or exceeds `timeout_seconds`."""
        summary: ResultSummary = self._submit_job(job)
        return summary

    def remeasure(self, job: RemeasurementJob) -> RemeasurementOutput:
        """Run `job` in the child process, with the errors of `segment`."""
        output: RemeasurementOutput = self._submit_job(job)
        return output

    def _submit_job(self, job: SegmentationJob | RemeasurementJob) -> Any:
        with self._job_lock:  # a cancelled workflow can still be running, and must not receive another job's result
            if (self._pipe.closed or not self._child.is_alive()) and not self._closed_event.is_set():
                self._restart_child()
            return self._send_request(job, self._settings.timeout_seconds)

    def raise_if_failed(self) -> None:
        """Raise SetupError if a restart of the child process could not load the models."""
        if self._load_error:
            raise self._load_error

    def _restart_child(self) -> None:
        """Start a new child. If that fails twice, make this process exit, instead of failing each queued exam."""
        for _ in range(2):
            try:
                self._start_child(max(self._settings.timeout_seconds, _MIN_LOAD_TIMEOUT_S))
                return
            except GlionodeError as error:
                cause = error
        self._load_error = SetupError(f"The models can no longer be loaded. {cause}")
        self._closed_event.wait()
        raise SystemExit

    def _start_child(self, timeout_s: float | None = None) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, child_pipe = context.Pipe()
        self._child = context.Process(target=_run_child, args=(_serve_jobs, child_pipe), daemon=True)
        self._child.start()
        child_pipe.close()
        try:
            identities: list[ModelIdentity] = self._send_request(self._settings, timeout_s)
            fingerprints = " ".join(identity.fingerprint for identity in identities)
            if self.fingerprints not in ("", fingerprints):
                raise SetupError("The models have changed on the disk. Restart the node and its workers.")
        except GlionodeError:
            self._kill_child()
            raise
        self.fingerprints, self.device = fingerprints, identities[-1].device

    def _send_request(
        self, request: SegmentationJob | RemeasurementJob | ModelSettings, timeout_s: float | None
    ) -> Any:
        try:
            self._pipe.send(request)
            if not self._pipe.poll(timeout_s):
                self._kill_child()
                raise TryAgainError(f"Processing took over {timeout_s:g} s. Raise timeout_seconds under [models].")
            response = self._pipe.recv()
        except (EOFError, OSError) as error:
            if self._closed_event.is_set():  # a shutdown: the step stays unfinished, and resumes at the next start
                raise SystemExit from error
            self._kill_child()
            raise TryAgainError("The process that runs the models died. Check that it has 4 GB of memory.") from error
        if isinstance(response, TryAgainError):  # after some errors a GPU works again only in a new process
            self._kill_child()
        if isinstance(response, Exception):
            raise response
        return response

    def _kill_child(self) -> None:
        self._child.kill()
        self._child.join(10)  # a process that is blocked in a GPU driver may never exit
        self._pipe.close()


def _run_child(serve_jobs: Callable[[Connection], None], pipe: Connection) -> None:
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.SIG_IGN)  # the parent kills the child once it has stopped taking tasks
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):  # the parent has died
        serve_jobs(pipe)


def _serve_jobs(pipe: Connection) -> None:
    os.nice(5)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("500")  # the OOM killer then selects this process first
    configure_logging()
    settings = pipe.recv()

    from node.models.loading import load_models, load_tumour_model, run_self_test

    try:
        models = load_models(settings)
        loaded = {OFFLINE_TUMOUR_MODEL: models.second_tumour, settings.tumour: models.tumour}
        tumour = {name: loaded.get(name) or load_tumour_model(settings, name) for name in settings.tumour_models}
        for model in filter(None, dict.fromkeys([models.brain, *tumour.values(), *models.second_readers])):
            run_self_test(model, settings)
            logger.info("Loaded the model %s on %s.", model.identity.name, model.identity.device)
    except GlionodeError as error:
        pipe.send(error)
        return
    response: object = [model.identity for model in (models.brain, *tumour.values()) if model]
    while True:
        pipe.send(response)
        job = pipe.recv()
        try:
            if isinstance(job, RemeasurementJob):
                response = run_remeasurement_job(job, tumour.values())
            else:
                response = run_segmentation_job(job, replace(models, tumour=tumour[job.model]))
        except GlionodeError as error:
            response = error
        except Exception as error:  # noqa: BLE001 - one exam's failure must not end the worker
            response = error if is_disk_full(error) else TryAgainError(log_failure(error))


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(0)
