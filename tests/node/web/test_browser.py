"""Tests of the web app in Chromium, with a real node, the real models and Orthanc."""

import copy
import io
import json
import re
from datetime import datetime

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from node.admin import users
from node.demo.scanner import scan_visit
from node.web.server import get_base_url
from pipelines.vocabulary import LABEL_COLOURS, Label, Role
from tests.node.web.conftest import PASSWORD
from tests.support import readers
from tests.support.environment import find_debian_program
from tests.support.images import flatten_series
from tests.support.peers import HOLD_INCOMPLETE, NodeProcess, run_orthanc, write_config

CHROMIUM_ARGUMENTS = [
    "--use-angle=swiftshader",
    "--enable-unsafe-swiftshader",
    "--disable-background-networking",
    "--no-proxy-server",
]
expect.set_options(timeout=600_000)


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        resolver_rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(
            executable_path=find_debian_program("chromium"), args=[*CHROMIUM_ARGUMENTS, resolver_rules]
        )
        page, errors = browser.new_page(viewport={"width": 1366, "height": 768}), []
        page.set_default_timeout(600_000)
        page.on("pageerror", lambda error: errors.append(error.message))
        page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
        page.on(
            "request",
            lambda request: (
                request.url.startswith(("http://127.0.0.1", "data:", "blob:")) or errors.append(request.url)
            ),
        )
        yield page
        browser.close()
    assert errors == []


def log_in(page, site, path):
    users.add_user(site, "reader", "reviewer", PASSWORD)
    page.goto(get_base_url(site.settings.web) + path)
    page.get_by_label("Name").fill("reader")
    page.get_by_label("Password").fill(PASSWORD)
    page.get_by_role("button", name="Log in").click()


def search_worklist(page, text):
    page.get_by_label("Search").wait_for()
    page.wait_for_load_state()  # input before the scripts have run triggers no search
    page.get_by_label("Search").fill(text)


def get_ce_positions(page, canvas):
    """Return the x positions of the CE pixels in `canvas`, from 0 at its left edge to 1 at its right."""
    expect(page.locator("#viewer")).to_have_attribute("data-ready", "true")
    pixels = np.asarray(Image.open(io.BytesIO(page.locator(canvas).screenshot())).convert("RGB")).astype(int)
    return np.nonzero(np.abs(pixels - LABEL_COLOURS[Label.CE]).max(axis=-1) < 30)[1] / pixels.shape[1]


def test_reader_reruns_held_exam_and_corrected_seg_reaches_orthanc(page, head, tmp_path):
    head = copy.deepcopy(head)
    sphere = np.linalg.norm(np.moveaxis(np.indices((21, 21, 21)), 0, -1) - 10, axis=-1) < 8
    head.signal[:, 100:121, 70:91, 115:136][:, sphere] = np.array([[370], [900], [620], [720]])  # on the left
    visit = scan_visit(head, {"PatientID": "B-1", "PatientName": "Browser^Phantom"}, datetime(2025, 1, 13, 9), 1)
    for image in visit[Role.FLAIR]:
        image.SeriesDescription = "DWI"  # a wrong description, which holds the exam
    with run_orthanc(tmp_path / "orthanc") as orthanc:
        config = write_config(tmp_path, orthanc.port, "quiet_seconds = 1\nincomplete_seconds = 1", HOLD_INCOMPLETE)
        with NodeProcess(config) as node:
            node.send(flatten_series(visit))
            log_in(page, node.site, "/")
            page.get_by_text("Fix and rerun").click()
            expect(page.locator(".note.bad")).to_contain_text("lacks FLAIR")
            page.wait_for_function("() => [...document.images].filter(image => image.naturalWidth).length == 4")
            page.get_by_label("FLAIR").select_option(label="3. DWI")
            page.get_by_role("button", name="Rerun").click()

            false_lesion = page.locator("#lesions tr", has_text="left")
            expect(false_lesion).to_have_count(1)
            node.wait_for_state("delivered")
            before_ml = float(page.locator("#ce-ml").inner_text())
            false_lesion.get_by_role("button", name="Remove").click()
            expect(page.get_by_text("Corrected by reader: L2 removed")).to_be_visible()
            node.wait_for(lambda: len(orthanc.list_instances()) == 4)
            page.get_by_role("button", name="Accept").click()
            expect(page.locator("#review")).to_have_text("accepted")
            after_ml = float(page.locator("#ce-ml").inner_text())

            page.keyboard.press("a")
            ce_positions = get_ce_positions(
                page, "#current-canvas"
            )  # the tumour is on the right, which is the viewer's left
            assert (len(ce_positions) > 100, ce_positions.max() < 0.5) == (True, True)
        tags = {
            instance_id: json.loads(orthanc.get(f"/instances/{instance_id}/simplified-tags"))
            for instance_id in orthanc.list_instances()
        }
        (corrected,) = (instance_id for instance_id in tags if "corrected" in tags[instance_id]["SeriesDescription"])
        (tmp_path / "seg.dcm").write_bytes(orthanc.get(f"/instances/{corrected}/file"))
    mask = readers.read_dcmqi_masks(tmp_path / "seg.dcm", tmp_path / "masks")["CE"]
    assert (mask.get_nonzero_ml(), before_ml - after_ml > 1) == (pytest.approx(after_ml, abs=0.006), True)


def test_viewer_synchronises_prior_and_patient_page_edits_events(page, served):
    log_in(page, served.site, "/exams/2")
    expect(page.locator("#viewer")).to_have_attribute("data-ready", "true")
    page.keyboard.press("a")
    page.get_by_role("button", name="L2").click()
    assert (
        get_ce_positions(page, "#prior-canvas").max() < 0.5,
        get_ce_positions(page, "#current-canvas").max() > 0.7,
    ) == (
        True,
        True,
    )
    positions_script = (
        "() => Object.values(document.getElementById('viewer').screens).map(view => [...view.scene.crosshairPos])"
    )
    current, prior = page.evaluate(positions_script)
    assert current == prior == pytest.approx([5 / 24, 10 / 24, 3 / 8], abs=0.03)  # NiiVue counts towards RAS
    page.keyboard.press("ArrowUp")
    assert [position[2] for position in page.evaluate(positions_script)] == pytest.approx([4 / 8] * 2, abs=0.01)
    page.locator("#prior-canvas").hover()
    page.mouse.wheel(0, -100)
    page.wait_for_function(f"() => ({positions_script})().every(position => Math.abs(position[2] - 4 / 8) > 0.05)")
    page.keyboard.press("o")
    assert len(get_ce_positions(page, "#current-canvas")) == 0
    page.route("**/aligned-flair.nii.gz", lambda route: route.abort(), times=1)
    for caption in ("Not loaded", "current"):
        page.locator("[data-sequence=flair]").click()
        expect(page.locator("figure:has(#current-canvas) figcaption")).to_contain_text(caption)

    page.get_by_role("link", name="P1").click()
    page.locator("#new-event").get_by_label("Date").fill("2025-04-22")
    page.get_by_role("button", name="Add").click()
    expect(page.locator(".verdict")).to_have_text("Baseline")
    page.locator("#new-event").get_by_label("Value").fill("half typ")
    page.locator("form:has([value='2025-04-22'])").get_by_role("button", name="Remove").click()
    expect(page.locator(".verdict")).not_to_have_text("Baseline")
    expect(page.locator("#new-event").get_by_label("Value")).to_have_value("half typ")
    page.get_by_role("link", name="Worklist").click()
    search_worklist(page, "nobody")
    expect(page.locator("#exams")).to_contain_text("No exam fits")
    assert ("view=" in page.url, "nobody" in page.url) == (True, False)


def test_worklist_pagination_keeps_search(page, served, monkeypatch):
    monkeypatch.setattr("node.web.pages._PAGE_SIZE", 1)
    log_in(page, served.site, "/")
    search_worklist(page, "P1")
    expect(page.get_by_role("button", name="More")).to_have_attribute("hx-get", re.compile("search=P1"))
    for button, exam_date in (("More", "2025-01-29"), ("Back", "2025-04-23")):
        page.get_by_role("button", name=button).click()
        expect(page.locator("#exams")).to_contain_text(exam_date)
    expect(page.get_by_label("Search")).to_have_value("P1")
