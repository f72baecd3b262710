import json
import re
import ssl
from datetime import timedelta

import httpx
import pytest

from node.admin import users
from node.demo.run import find_free_ports
from node.settings import load_settings
from node.site import Site
from node.web import login, pages
from node.web.api import accounts, changes, files, records
from node.web.app import create_app
from node.web.server import run_web_server
from pipelines.errors import SetupError
from tests.node.web.conftest import PASSWORD
from tests.support.environment import find_debian_program, invoke_cli, run_glionode, run_program
from tests.support.peers import write_config

ADMIN_PATHS = ("/admin", "/api/users", "/api/audit", "/discard")
SELF_SERVICE_PATHS = ("/logout", "/api/password")


def list_routes(site):
    """Return the method and path of each route: API routes from the OpenAPI document, the rest from their routers."""
    api_routes = {
        (method.upper(), path) for path, methods in create_app(site).openapi()["paths"].items() for method in methods
    }
    assert len(api_routes) == sum(len(module.router.routes) for module in (accounts, changes, files, records))
    page_routes = {
        (method, route.path) for module in (login, pages) for route in module.router.routes for method in route.methods
    }
    return sorted(
        api_routes | page_routes | {("GET", "/api/openapi.json"), ("GET", "/static/app.js"), ("GET", "/nowhere")}
    )


def test_every_route_requires_login_and_role(served, client):
    anonymous, forged, viewer, reviewer = client(), client(), client("viewer"), client("reviewer")
    forged.headers["Authorization"] = "Bearer gn_x"
    forged.cookies["glionode_session"] = viewer.headers["Authorization"].removeprefix("Bearer ")
    for method, path in list_routes(served.site):
        url = re.sub(r"\{\w+\}", "1", path)
        if path != "/login":
            assert [caller.request(method, url).status_code for caller in (anonymous, forged)] == [401, 401], path
        if any(part in path for part in ADMIN_PATHS):
            assert [caller.request(method, url).status_code for caller in (viewer, reviewer)] == [403, 403], path
        elif method != "GET" and path not in (*SELF_SERVICE_PATHS, "/login"):
            assert viewer.request(method, url).status_code == 403, path
    del forged.headers["Authorization"]
    assert forged.get("/api/patients").status_code == 401  # an API token is not valid as a session cookie
    assert "status" in anonymous.get("/health").json()
    assert anonymous.get("/exams/2", headers={"Accept": "text/html"}).headers["location"] == "/login?next=/exams/2"


def test_session_requires_csrf_token_and_ends_at_logout(served, client):
    client("reviewer")
    browser, decision = client(), {"decision": "accepted"}
    response = browser.post("/login", data={"name": " Reviewer", "password": PASSWORD, "next": "//example.org"})
    assert (response.headers["location"], "HttpOnly" in response.headers["set-cookie"]) == ("/", True)
    token = {"X-CSRF-Token": re.search(r'csrf-token" content="(\w+)', browser.get("/").text)[1]}
    for headers, status in (({}, 403), (token | {"Sec-Fetch-Site": "same-site"}, 403), (token, 200)):
        assert browser.post("/api/results/2/review", json=decision, headers=headers).status_code == status
    cookies = dict(browser.cookies)
    browser.post("/logout", headers=token)
    browser.cookies.update(cookies)
    assert browser.get("/api/patients").status_code == 401


def test_token_is_invalid_after_expiry_password_change_or_user_removal(served, client):
    viewer, admin = client("viewer"), client("admin")
    expired_token = users.issue_token(served.site, "viewer", timedelta(seconds=-1), is_session=False)
    assert viewer.get("/api/patients", headers={"Authorization": f"Bearer {expired_token}"}).status_code == 401
    assert viewer.post("/api/password", json={"old_password": PASSWORD, "password": "short"}).status_code == 422
    assert viewer.post("/api/password", json={"old_password": PASSWORD, "password": "x" * 12}).status_code == 204
    assert viewer.get("/api/patients").status_code == 401
    assert run_glionode("users", "remove", "admin", "--config", served.config).returncode == 0
    assert admin.get("/api/users").status_code == 401
    stored = b"".join(path.read_bytes() for path in served.site.storage.root.glob("glionode.sqlite*"))
    assert (b"$argon2id$" in stored, PASSWORD.encode() in stored, expired_token.encode() in stored) == (
        True,
        False,
        False,
    )


def test_cli_token_authenticates_api_requests(served, client):
    client("viewer")
    token = json.loads(invoke_cli("users", "token", "viewer", "--json", "--config", served.config).stdout)["token"]
    assert client().get("/api/patients", headers={"Authorization": f"Bearer {token}"}).status_code == 200


def test_login_is_throttled_even_with_correct_password(client):
    client("viewer")
    browser = client()
    responses = [
        browser.post("/login", data={"name": "viewer", "password": password}) for password in ["wrong"] * 5 + [PASSWORD]
    ]
    assert [response.status_code for response in responses] == [403] * 5 + [429]


def test_audit_trail_records_accesses_and_changes(client):
    reviewer = client("reviewer")
    for path in ("/exams/2", "/exams/2", "/api/results/2/files/seg.dcm"):
        assert reviewer.get(path).status_code == 200
    reviewer.post("/api/results/2/review", json={"decision": "rejected"})
    entries = client("admin").get("/api/audit", params={"patient": 1, "limit": 3}).json()["items"]
    assert [(entry["actor"], entry["action"], entry["detail"]) for entry in entries] == [
        ("reviewer", "reject", "result 2 of exam 2"), ("reviewer", "see", "files of exam 2"),
        ("reviewer", "see", "exam 2")
    ]  # fmt: skip


def test_web_app_escapes_dicom_text_and_rejects_large_bodies(served, client):
    text, reviewer = "<img src=x onerror=1>'\"", client("reviewer")
    served.run_until_idle(served.scan_visit("2025-01-01", PatientID=text, PatientName=text, SeriesDescription=text)[:3])
    for path in ("/", "/patients/2", "/exams/3"):
        page = reviewer.get(path, params={"search": text}).text
        assert ("<img src=x" in page, "&lt;img src=x" in page) == (False, True)
    assert reviewer.get("/api/exams", params={"search": "%"}).json()["items"] == []
    assert reviewer.post("/api/results/2/review", content=bytes(70_000)).status_code == 413
    assert reviewer.get("/api/results/2/files/..%2F..%2Fglionode.sqlite").status_code == 404


@pytest.mark.slow
def test_init_generates_unique_admin_password(tmp_path):
    passwords = [
        run_glionode("init", tmp_path / name, "--offline").stderr.split("again: ")[1].split()[0] for name in "ab"
    ]
    site = Site.open(tmp_path / "a" / "glionode.toml")
    assert [users.verify_password(site, "admin", password) for password in passwords] == [True, False]


@pytest.mark.slow
def test_non_loopback_host_requires_tls_or_proxy(tmp_path):
    with pytest.raises(SetupError, match="give a certificate"):
        load_settings(write_config(tmp_path, rest='[web]\nhost = "0.0.0.0"'))
    assert load_settings(write_config(tmp_path, rest='[web]\nhost = "0.0.0.0"\nproxies = ["10.0.0.5"]')).web.proxies
    subject = "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"
    arguments = "req", "-x509", "-nodes", "-keyout", "key.pem", "-out", "cert.pem", *subject
    run_program(find_debian_program("openssl"), *arguments, cwd=tmp_path)
    (port,) = find_free_ports(1)
    site = Site.open(write_config(tmp_path, rest=f'[web]\nport = {port}\ncertificate = "cert.pem"\nkey = "key.pem"'))
    users.add_user(site, "reader", "viewer", PASSWORD)
    tls_context = ssl.create_default_context(cafile=tmp_path / "cert.pem")
    with run_web_server(site), httpx.Client(verify=tls_context, trust_env=False) as browser:
        response = browser.post(f"https://127.0.0.1:{port}/login", data={"name": "reader", "password": PASSWORD})
    assert "Secure" in response.headers["set-cookie"]
