import pytest
from pydantic import ValidationError

from node.settings.dicom import Destination, ListenerSettings


@pytest.mark.parametrize(
    ("table", "settings", "cause"),
    [
        (ListenerSettings, {"tls": {"certificate": "a"}}, "give ca"),
        (ListenerSettings, {"allowed_callers": [{}]}, "give an ae_title, addresses, or both"),
        (ListenerSettings, {"allowed_callers": [{"addresses": ["pacs"]}]}, "IPv4 or IPv6 network"),
        (Destination, {"url": "https://a.test", "port": 104}, "either url, or host and port"),
        (Destination, {"url": "https://me:secret@a.test"}, "no password"),
        (Destination, {"url": "http://a.test", "token": "secret"}, "would expose the login"),
        (Destination, {"url": "http://a.test", "tls": True}, "starts with https"),
        (Destination, {"url": "https://a.test", "commitment": True}, "commitment needs"),
    ],
)
def test_dicom_settings_reject_unsafe_or_contradictory_values(table, settings, cause):
    with pytest.raises(ValidationError, match=cause):
        table(**settings | ({"name": "it"} if table is Destination else {}))
