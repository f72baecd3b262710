import random
from datetime import timedelta

import pytest
from sqlalchemy import update

from db.tables import Instance, Patient, Prior, Search
from node.demo.scanner import create_study_tags
from node.stages.priors.file_import import import_files
from pipelines.identification.body_part_names import BodyPart
from pipelines.vocabulary import Role
from tests.support.images import (
    VISIT_START,
    create_noise,
    create_oblique_grid,
    create_series,
    create_visit,
    flatten_series,
    save_images,
)
from tests.support.ingest import age_instances, copy_with_tags, count_instance_states, count_rows, get_states

ARCHIVE_CONFIG = '[archive]\nae_title = "PACS"\nhost = "127.0.0.1"\nport = {}\n'
HEAD_SIZED_VOLUME = create_noise(create_oblique_grid((4, 10, 10), (35, 23, 23)))
SLAB_VOLUME = create_noise(create_oblique_grid((4, 10, 10), (4, 23, 23)))


@pytest.fixture
def archive_node(make_node, pacs, monkeypatch):
    """A node with an archive whose searches stay pending."""
    monkeypatch.setattr("node.stages.priors.retrieval.fetch_next_prior", lambda *_: None)
    return make_node(rest=ARCHIVE_CONFIG.format(pacs.port))


def create_study(*names, volume=SLAB_VOLUME, **tags):
    tags = create_study_tags(VISIT_START + timedelta(days=30)) | {"BodyPartExamined": ""} | tags
    return [image for name in names for image in create_series(Role.T2, volume, SeriesDescription=name, **tags)]


@pytest.mark.parametrize(
    "tags",
    [
        {"BodyPartExamined": "KNEE"},
        {"StudyDescription": "IRM rachis lombaire"},
        {"ProtocolName": "mpMRT Prostata"},
        {"ReceiveCoilName": "Breast_18"},
        {"volume": create_noise(create_oblique_grid((4, 10, 10), (6, 38, 38)))},
    ],
)
def test_other_body_part_creates_no_exam_patient_or_search_and_expires(archive_node, tags):
    assert archive_node.run_until_idle(create_study("localizer", "t2_tse", **tags)) == []
    assert [count_rows(archive_node, table) for table in (Patient, Search)] == [0, 0]
    age_instances(archive_node, 29)
    assert count_instance_states(archive_node) == {"other body part": 8}
    age_instances(archive_node, 2)
    assert count_instance_states(archive_node) == {}


@pytest.mark.parametrize("step", [1, -1])
def test_study_is_excluded_even_if_first_series_names_no_body_part(archive_node, step):
    for image in create_study("localizer", "t2_tse_tra", "t2_tse_sag LWS")[::step]:
        exams = archive_node.run_until_idle([image])
    assert (exams, count_rows(archive_node, Patient), count_rows(archive_node, Search)) == ([], 0, 0)
    assert count_instance_states(archive_node) == {"other body part": 12}


def test_knee_study_on_same_date_does_not_change_brain_exam(node):
    expected = node.run_until_idle(flatten_series(create_visit()))
    knee = create_study("localizer", "t2_tse knee", **create_study_tags(VISIT_START + timedelta(hours=1)))
    node.run_until_idle(knee[:4])
    assert (node.run_until_idle(knee[4:]), node.job_count) == (expected, 1)


@pytest.mark.parametrize(
    "tags",
    [
        {"StudyDescription": "MRI brain and spine", "BodyPartExamined": "CSPINE"},
        {"StudyDescription": "Head/neck", "BodyPartExamined": "HEADNECK"},
        {"BodyPartExamined": "KNEE"},
        {"BodyPartExamined": ""},
    ],
)
def test_brain_study_is_processed_in_any_arrival_order(archive_node, tags):
    brain = flatten_series(create_visit(**tags))
    study_tags = {key: brain[0].get(key) for key in ("StudyInstanceUID", "StudyDate", "StudyTime")}
    spine = create_study("t2_tse_sag c-spine", **tags | study_tags)
    random.Random(0).shuffle(brain)
    for images in (spine, brain[:1], brain[1:3], brain[3:]):
        exams = archive_node.run_until_idle(images)
    assert (get_states(exams), count_rows(archive_node, Search)) == (["ready"], 1)
    assert count_instance_states(archive_node) == {"in use": 32}


def test_unnamed_head_sized_series_is_held_and_starts_no_search(archive_node):
    spine = create_study("t2_tse_sag LWS")
    archive_node.run_until_idle(spine)
    exams = archive_node.run_until_idle(
        create_study("t2", volume=HEAD_SIZED_VOLUME, StudyInstanceUID=spine[0].StudyInstanceUID)
    )
    assert (get_states(exams), count_rows(archive_node, Search)) == (["held"], 0)


def test_spine_series_does_not_replace_brain_series(node):
    brain = flatten_series(create_visit(StudyDescription="Brain and spine"))
    tags = create_study_tags(VISIT_START) | {
        "StudyInstanceUID": brain[0].StudyInstanceUID,
        "BodyPartExamined": "TSPINE",
    }
    (exam,) = node.run_until_idle(brain + create_study("t2_tse_sag", volume=HEAD_SIZED_VOLUME, **tags))
    assert [row["description"] for row in exam["series"] if row["selected"] and row["role"] == "t2"] == ["T2 TSE"]


@pytest.mark.parametrize("copy_tags", [{}, {"InstitutionName": "Added by PACS"}])
def test_import_excludes_other_body_part_unless_declared_brain(node, tmp_path, copy_tags):
    images = flatten_series(create_visit(StudyDescription="MRI knee", BodyPartExamined="KNEE"))
    import_files(node.site, save_images(images, tmp_path / "first"), print, send=False)
    assert node.run_until_idle() == []
    directory = save_images(copy_with_tags(images, **copy_tags), tmp_path / "second")
    import_files(node.site, directory, print, send=False, is_brain=True)
    assert (get_states(node.run_until_idle()), count_instance_states(node)["in use"]) == (["ready"], 28)


def test_prior_row_of_imported_knee_study_expires_with_its_files(node, tmp_path):
    import_files(node.site, save_images(create_study("pd knee"), tmp_path / "disc"), print, send=False)
    node.run_until_idle()
    age_instances(node, 31)
    assert (count_rows(node, Prior), count_rows(node, Instance)) == (0, 0)


def test_backfill_excludes_knee_studies_held_under_format_0003(node, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("pipelines.identification.body_parts.classify_series", lambda _: BodyPart.HEAD)
        node.run_until_idle(flatten_series(create_visit()) + create_visit(VISIT_START + timedelta(days=90))[Role.T1])
        exams = node.run_until_idle(create_study("pd knee") + create_study("pd knee", PatientID="P2"))
    assert get_states(exams) == ["ready", "held", "held", "held"]
    with node.site.database.begin_write() as session:
        session.execute(update(Instance).values(study_instance_uid=None))
    assert (node.run_until_idle(), count_rows(node, Patient)) == (exams[:2], 1)
    assert count_instance_states(node) == {"in use": 35, "other body part": 8}
