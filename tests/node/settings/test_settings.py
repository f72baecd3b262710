import pytest

from node.settings import load_settings
from pipelines.errors import SetupError
from tests.support.environment import ROOT

DESTINATION = '[[destinations]]\nname = "a"\nae_title = "A"\nhost = "127.0.0.1"\nport = 104\n'


def load_toml(tmp_path, text):
    (tmp_path / "glionode.toml").write_bytes(text.encode())
    return load_settings(tmp_path / "glionode.toml")


@pytest.mark.parametrize("path", sorted((ROOT / "config").glob("*.toml")), ids=lambda path: path.name)
def test_example_configurations_load(path):
    assert load_settings(path).destinations


def test_defaults_use_loopback_and_adjacent_data_directory(tmp_path):
    settings = load_toml(tmp_path, "")
    assert (settings.listener.host, settings.listener.incomplete_seconds) == ("127.0.0.1", 300)
    assert settings.data_dir == tmp_path / "data"


def test_load_settings_accepts_bom_and_crlf(tmp_path):
    assert load_toml(tmp_path, '\ufeff[listener]\r\nport = "104"\r\nae_title = "NODE "\r\n').listener.ae_title == "NODE"


def test_environment_overrides_single_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("GLIONODE_LISTENER__PORT", "4000")
    listener = load_toml(tmp_path, '[listener]\nport = 104\nae_title = "NODE"').listener
    assert (listener.port, listener.ae_title) == (4000, "NODE")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[listener]\nquiet_second = 3", r"listener.quiet_second is not a setting \(did you mean quiet_seconds"),
        ('[listener]\ndata_dir = "x"', "data_dir belongs under another heading"),
        ("[listener]\nport = 70000", r"listener.port: .* 65535\.$"),
        ("[listener]\nquiet_seconds = -1", r"listener.quiet_seconds: .* 0\.$"),
        ('[listener]\nae_title = "MUCH_TOO_LONG_A_TITLE"', "1 to 16 ASCII characters"),
        ('[listener]\nhost = "0.0.0.0"', "allowed_callers"),
        ("[listener\n", "not TOML.*line 1"),
        ('[web]\nkey = "key.pem"', "web: key needs its certificate"),
        ('data_dir = "~no-such-user"', "data_dir: .*~/"),
        (DESTINATION * 2, "same name"),
        (DESTINATION.replace("port = 104", ""), "destinations.1.port: Field required"),
    ],
)
def test_load_settings_names_invalid_key(tmp_path, text, message):
    with pytest.raises(SetupError, match=message):
        load_toml(tmp_path, text)


@pytest.mark.parametrize("url_suffix", ["me:secret/name", "me:a@b:secret/c@host/name", "me:a@secret/c@host/name"])
def test_database_url_error_omits_password(tmp_path, url_suffix):
    with pytest.raises(SetupError, match="database_url") as raised:
        load_toml(tmp_path, f'database_url = "postgresql://{url_suffix}"')
    assert "secret" not in str(raised.value)


def test_response_method_is_case_insensitive(tmp_path, monkeypatch):
    assert load_toml(tmp_path, '[response]\nmethod = "2D"').response.method == "2d"
    monkeypatch.setenv("GLIONODE_RESPONSE__METHOD", "Volume")
    assert load_toml(tmp_path, "").response.method == "volume"
