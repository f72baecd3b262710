import os
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from node.models.catalogue import CATALOGUE
from node.models.store import ModelStore
from pipelines.inference.manifest import hash_file
from tests.support.networks import write_hd_bet_model, write_hd_glio_model, zip_directory


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """Return the path of an empty model store."""
    monkeypatch.setenv("GLIONODE_MODELS__DIRECTORY", str(tmp_path / "store"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "store"


@pytest.fixture
def shared_conversion_cache(store):
    """Link `store` to the session's cache, so that the offline models are not converted to OpenVINO in each test."""
    cache_directory = ModelStore(Path(os.environ["XDG_DATA_HOME"], "glionode", "models")).cache_directory
    cache_directory.mkdir(parents=True, exist_ok=True)
    store.mkdir()
    ModelStore(store).cache_directory.symlink_to(cache_directory)


@pytest.fixture(scope="session")
def archives(tmp_path_factory):
    directory = tmp_path_factory.mktemp("archives")
    write_hd_bet_model(directory / "hd-bet")
    write_hd_glio_model(directory / "hd-glio", patch=96)
    return {
        name: zip_directory(directory / name, directory / CATALOGUE[name].file_name) for name in ("hd-bet", "hd-glio")
    }


@pytest.fixture
def server(archives, monkeypatch):
    """Serve `archives` with redirects and ranges, as Zenodo does. `truncate_at` truncates the next response."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith("/files/"):
                self.send_response(301)
                self.send_header("Location", f"/files{self.path}")
                self.end_headers()
                return
            content = (archives["hd-bet"].parent / self.path.removeprefix("/files/")).read_bytes()
            start = int(self.headers.get("Range", "0").strip("bytes=-")) * http_server.honours_ranges
            http_server.range_starts.append(start)
            self.send_response(416 if start >= len(content) else 206 if start else 200)
            self.send_header("Content-Length", str(len(content[start:])))
            self.end_headers()
            self.wfile.write(content[start:][: http_server.truncate_at])
            http_server.truncate_at = None

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http_server:
        http_server.range_starts, http_server.truncate_at, http_server.honours_ranges = [], None, True
        threading.Thread(target=http_server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("GLIONODE_MODELS__DOWNLOAD_FROM", f"http://127.0.0.1:{http_server.server_port}")
        for name, path in archives.items():
            monkeypatch.setitem(CATALOGUE, name, replace(CATALOGUE[name], checksum=f"md5:{hash_file(path, 'md5')}"))
        yield http_server
        http_server.shutdown()
