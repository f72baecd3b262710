from contextlib import ExitStack
from datetime import timedelta

import httpx
import pytest

from db.states import UserRole
from node.admin import users
from node.web.server import get_base_url, run_web_server
from tests.node.conftest import add_radiotherapy_end

PASSWORD = "correct horse battery"


@pytest.fixture
def served(node, pacs):
    """Yield a node that serves the web app. Its patient has a baseline, and a second exam with a new left lesion."""
    pacs.start()
    node.run_until_idle(node.scan_visit("2025-01-29", (5, 2, 2)))
    add_radiotherapy_end(node)
    node.run_until_idle(node.scan_visit("2025-04-23", (5, 2, 2), (4, 12, 17)))
    node.attempt_deliveries()
    with run_web_server(node.site):
        yield node


@pytest.fixture
def client(served):
    """Yield a factory of HTTP clients, each with an API token for `role`, or unauthenticated if it is None."""
    with ExitStack() as clients:

        def create_client(role=None):
            headers = {}
            if role:
                users.add_user(served.site, role, UserRole(role), PASSWORD)
                token = users.issue_token(served.site, role, timedelta(1), is_session=False)
                headers["Authorization"] = f"Bearer {token}"
            url = get_base_url(served.site.settings.web)
            return clients.enter_context(httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=60))

        yield create_client
