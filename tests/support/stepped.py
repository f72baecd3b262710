"""A node whose real dispatcher and workflows run synchronously, with given masks in place of the models."""

import hashlib
import io
from dataclasses import replace
from datetime import datetime
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from sqlalchemy import select, update

from db.database import Database
from db.tables import Commitment, Delivery, utc_now
from node.dicom.listener import run_listener
from node.models.store import ModelStore
from node.outputs.aligned_images import read_segmentation, write_aligned_images
from node.outputs.result import write_result
from node.records.tasks import Task, TaskKind
from node.records.views.listings import list_exam_rows, load_volume_history
from node.runtime.workflows import create_commitment_handlers, dispatch_tasks, run_workflow
from node.settings import load_settings
from node.site import Site
from node.stages.processing.jobs import ModelUnavailableError, create_remeasurement_output
from pipelines.imaging.volume import AXIAL_LPS, Grid
from pipelines.provenance import ModelIdentity
from pipelines.stopwatch import Stopwatch
from pipelines.vocabulary import SEQUENCES, Label
from tests.support.images import create_noise, create_processed_exam, create_visit, flatten_series
from tests.support.peers import write_config

# Voxels of 0.027 mL, around the origin. The patient's right is at the low columns.
CUBE_GRID = Grid.from_steps((8, 24, 24), AXIAL_LPS * 3, np.array([-34.5, -34.5, -10.5]))


def draw_cubes(*cubes):
    """Each is a side in voxels, and a row and a column to start at. NE is a fixed slab."""
    array = np.zeros(CUBE_GRID.shape, np.uint8)
    array[:, 20:, :] = Label.NE
    for side, row, column in cubes:
        array[1 : 1 + side, row : row + side, column : column + side] = Label.CE
    return array


@cache
def create_empty_database():
    with TemporaryDirectory() as directory:
        Database(f"sqlite:///{directory}/source").copy_to_sqlite(copy_path := Path(directory, "copy"))
        return copy_path.read_bytes()


def copy_empty_database(settings):
    """Give a new SQLite site a migrated database, so that the migrations run once per test process."""
    if not settings.database_url and not settings.data_dir.exists():
        settings.data_dir.mkdir(0o700)
        (settings.data_dir / "glionode.sqlite").write_bytes(create_empty_database())


class SteppedNode:
    def __init__(self, directory, pacs_port, listener="quiet_seconds = 0", rest="", **options):
        self.config = write_config(directory, pacs_port, listener, rest, **options)
        copy_empty_database(load_settings(self.config))
        self.site, self.models, self.masks = Site.open(self.config), [], {}
        self.job_count, self.during_job, self.weights = 0, lambda: None, "0"
        self.queued_tasks, self.queued_deliveries = [], []
        self.brain_model, self.edits, self.remeasured_masks, self.remeasurements = {}, {}, {}, []
        self.remeasured_alternatives = {}

    def segment(self, job):
        self.job_count += 1
        self.during_job()
        self.models.append(job.model)
        manifest = ModelStore(self.site.settings.models.directory).read_tumour_manifest(job.model)
        roles = manifest.select_channels(job.exam.selection.selected)
        result = create_processed_exam(job.exam, needed=roles, input_findings=job.input_findings)
        if (mask := self.masks.get(str(job.exam.date))) is not None:
            labels = result.segmentation.labels.with_array(mask)
            changes = {
                "labels": labels,
                "aligned_labels": labels,
                "models": {"tumour": ModelIdentity("drawn", self.weights * 64)} | self.brain_model,
            }
            result = replace(result, segmentation=replace(result.segmentation, **changes))
        if edit := self.edits.get(str(job.exam.date)):
            result = replace(result, segmentation=edit(result.segmentation))
        write_aligned_images(result.segmentation, job.output_directory)
        return write_result(result, job.output_directory, job.tracking_key, Stopwatch())

    def remeasure(self, job):
        """Returns the mask in `remeasured_masks` for the exam's date, or else the stored one."""
        self.remeasurements.append(job)
        self.during_job()
        if job.fingerprint != ModelIdentity("drawn", self.weights * 64).fingerprint:
            raise ModelUnavailableError(job.fingerprint)
        stored = read_segmentation(job.directory, job.summary)
        labels = stored.labels.with_array(self.remeasured_masks.get(str(job.summary.date), stored.labels.array))
        alternatives = self.remeasured_alternatives.get(str(job.summary.date), {})
        return create_remeasurement_output(replace(stored, labels=labels, alternative_volumes_ml=alternatives))

    def scan_visit(self, exam_date, *cubes, roles=SEQUENCES, grid=CUBE_GRID, **tags):
        """Return the images of a visit for which the model will predict `cubes`."""
        self.masks[exam_date] = draw_cubes(*cubes)
        series_by_role = create_visit(datetime.fromisoformat(f"{exam_date} 09:00"), volume=create_noise(grid), **tags)
        return flatten_series({role: images for role, images in series_by_role.items() if role in roles})

    def receive_images(self, images):
        for image in images:
            image.save_as(file := io.BytesIO(), enforce_file_format=True)
            self.site.storage.receive_bytes(hashlib.sha256(file.getvalue()).hexdigest(), [file.getvalue()])

    def enqueue(self, task):
        (self.queued_deliveries if task.kind is TaskKind.DELIVER else self.queued_tasks).append(task)
        return True

    def run_step(self, _task, step, *arguments):
        return step(*arguments)

    def take_due_tasks(self):
        """Dispatch, and take all tasks but deliveries out of the queue."""
        for _ in range(2):  # what one dispatch indexes is due at the next
            dispatch_tasks(self.site, self)
        tasks, self.queued_tasks = self.queued_tasks, []
        return tasks

    def run_task(self, task):
        """Run the workflow of `task`, and then that of the task that it enqueues, if any."""
        run_workflow(self.site, self, self, task)
        if self.queued_tasks:
            self.run_task(self.queued_tasks.pop())

    def run_until_idle(self, images=()):
        """Receive `images` and run all due tasks except deliveries. Return the exams, oldest first."""
        self.receive_images(images)
        while tasks := self.take_due_tasks():
            for task in tasks:
                self.run_task(task)
        return self.list_exams()

    def attempt_deliveries(self):
        """Attempt each pending delivery now. Return the delays in seconds until the next attempts."""
        self.run_until_idle()
        with self.site.database.begin_write() as session:
            session.execute(update(Delivery).where(Delivery.due_at.is_not(None)).values(due_at=utc_now()))
        self.take_due_tasks()
        tasks, self.queued_deliveries = self.queued_deliveries, []
        for task in dict.fromkeys(tasks):
            self.run_task(task)
        with self.site.database.begin_read() as session:
            pending = session.scalars(select(Delivery).where(Delivery.due_at.is_not(None)))
            return sorted(
                {
                    round((delivery.due_at - (delivery.last_attempt_at or utc_now())).total_seconds())
                    for delivery in pending
                }
            )

    def start_listener(self):
        return run_listener(self.site.settings.listener, self.site.storage, create_commitment_handlers(self.site))

    def send_commitment_reports(self):
        """Attempt each commitment report now. Return the number that remain."""

        def pending():
            with self.site.database.begin_read() as session:
                return session.scalars(select(Commitment.id)).all()

        for row in pending():
            self.run_task(Task(TaskKind.COMMIT, row))
        return len(pending())

    def list_exams(self):
        return list_exam_rows(self.site, 100, None)[::-1]

    def get_volume_fields(self, *fields, patient="P1"):
        rows = load_volume_history(self.site, patient, None).rows
        return [tuple(row[field] for field in fields) if len(fields) > 1 else row[fields[0]] for row in rows]
