import pytest

from node.storage import Storage
from tests.support.certificates import Certificates


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates")).generate_all()


@pytest.fixture
def storage(tmp_path):
    return Storage(tmp_path / "data")
