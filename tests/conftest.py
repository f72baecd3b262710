import io
import os
import socket
import tarfile
from datetime import datetime
from uuid import uuid4

import pytest
import torch
from sqlalchemy import create_engine

from node.demo.scanner import scan_visit
from node.models.loading import load_brain_model, load_tumour_model
from node.settings import ModelSettings
from pipelines.chain.segmentation import Models
from pipelines.dicom.pixels import read_volume
from pipelines.phantom import HeadPhantom, Tumour
from tests.support.environment import get_public_data
from tests.support.images import read_stacks_in, save_images
from tests.support.peers import ScriptedPacs
from tests.support.postgresql import Postgresql

SLOW_TEST_PATHS = (
    "pipelines/research/training",
    "node/runtime",
    "pipelines/research/synthesis",
    "test_end_to_end.py",
    "deployment",
    "node",
    "pipelines/inference",
    "pipelines/chain",
)
# A test that uses one of these is marked `slow`.
SLOW_FIXTURES = {"make_node", "models", "head", "upenn", "vendor_series", "database_url"}


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=5, help="How often test_kills.py kills the node: a multiple of 5")
    parser.addoption("--kill-seed", type=int, default=1, help="The seed of the kill times")
    parser.addoption("--update-snapshots", action="store_true", help="Rewrite the snapshots in tests/interface")
    parser.addoption("--real-models", action="store_true", help="Use the offline models in place of fixed masks")


def pytest_itemcollected(item):
    if SLOW_FIXTURES.intersection(item.fixturenames):
        item.add_marker(pytest.mark.slow)


def pytest_collection_modifyitems(config, items):
    """xdist assigns files in this order. With only fast files at the end, the workers finish together."""
    slow_paths = [config.rootpath / "tests" / path for path in SLOW_TEST_PATHS]

    def get_rank(item):
        return next((rank for rank, path in enumerate(slow_paths) if item.path.is_relative_to(path)), len(slow_paths))

    items.sort(key=get_rank)


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """No test sees the user's models, and no download leaves this machine: its URL is a closed loopback port."""
    base_directory = tmp_path_factory.getbasetemp()
    session_directory = base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory
    with pytest.MonkeyPatch.context() as patch, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        patch.setenv("XDG_DATA_HOME", str(session_directory / "user"))  # all workers share the converted models
        patch.setenv("GLIONODE_MODELS__DOWNLOAD_FROM", f"http://127.0.0.1:{closed.getsockname()[1]}")
        patch.setenv("no_proxy", "127.0.0.1")
        torch.save(torch.zeros(1), io.BytesIO())  # it caches a table of types, which some tests patch for nnU-Net
        yield


def _extract_archive(name, factory):
    directory = factory.mktemp(name)
    with tarfile.open(get_public_data(f"{name}.tar.xz")) as archive:
        archive.extractall(directory, filter="data")
    return directory / name


@pytest.fixture(scope="session")
def upenn(tmp_path_factory):
    return _extract_archive("upenn-gbm-00001", tmp_path_factory)


@pytest.fixture(scope="session")
def vendor_series(tmp_path_factory):
    return _extract_archive("series", tmp_path_factory)


@pytest.fixture(scope="session")
def models():
    settings = ModelSettings(brain="deepbet", device="cpu")
    return Models(load_brain_model(settings), load_tumour_model(settings, "compact"))


@pytest.fixture(scope="session")
def head():
    return HeadPhantom.create_healthy().with_tumour(Tumour(enhancing_radius_mm=16, oedema_radius_mm=26))


@pytest.fixture(scope="session")
def head_series(head):
    return scan_visit(head, {"PatientID": "ID-7731", "PatientName": "Secret^Phantom"}, datetime(2024, 3, 5, 9), 1)


@pytest.fixture(scope="session")
def head_directory(head_series, tmp_path_factory):
    directory = tmp_path_factory.mktemp("head")
    for role, images in head_series.items():
        save_images(images, directory / role)
    return directory


@pytest.fixture(scope="session")
def head_images(head_series, head_directory):
    return {role: read_volume(read_stacks_in(head_directory / role)[0]) for role in head_series}


@pytest.fixture
def pacs():
    peer = ScriptedPacs()
    yield peer
    peer.entity.shutdown()


@pytest.fixture(scope="session")
def postgresql():
    with Postgresql() as server:
        yield server.url


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request):
    """Empty for SQLite, as in a configuration."""
    if request.param == "sqlite":
        return ""
    url, name = request.getfixturevalue("postgresql"), f"test_{uuid4().hex}"
    with create_engine(f"{url}/postgres", isolation_level="AUTOCOMMIT").connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
    return f"{url}/{name}"
