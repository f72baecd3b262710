"""An implicit acceptance covers only the lesions that were new when it was given."""

from functools import partial

import pytest
from sqlalchemy import update

from db.states import ReviewState
from db.tables import Result, utc_now
from node.review.proposals import propose_mask, review_proposal
from pipelines.imaging.nifti import write_nifti
from pipelines.imaging.volume import Volume
from pipelines.vocabulary import Role
from tests.node.conftest import add_radiotherapy_end
from tests.support.stepped import CUBE_GRID, draw_cubes

TARGET, OLD_LESION, NEW_FOCUS = (5, 2, 2), (4, 12, 14), (2, 2, 14)


@pytest.mark.parametrize("origin", ["uploaded mask", "release 0.3.0"])
def test_implicit_acceptance_excludes_lesion_that_late_prior_makes_new(node, tmp_path, origin):
    scan_visit = partial(node.scan_visit, roles=(Role.T1C, Role.FLAIR))
    node.run_until_idle(scan_visit("2025-01-29", TARGET, OLD_LESION))
    add_radiotherapy_end(node)
    if origin == "uploaded mask":
        node.run_until_idle(scan_visit("2025-06-18", TARGET, OLD_LESION))
        write_nifti(Volume(draw_cubes(TARGET, OLD_LESION, NEW_FOCUS), CUBE_GRID), tmp_path / "mask.nii.gz")
        review_proposal(node.site, propose_mask(node.site, 2, tmp_path / "mask.nii.gz"), ReviewState.ACCEPTED)
        node.run_until_idle()
    else:
        node.run_until_idle(scan_visit("2025-06-18", TARGET, OLD_LESION, NEW_FOCUS))
        with node.site.database.begin_write() as session:
            session.execute(update(Result).where(Result.id == 2).values(review="accepted", reviewed_at=utc_now()))
    assert node.get_volume_fields("needs_review", "volumetric_suggestion")[1] == (False, "progressive disease")

    node.run_until_idle(scan_visit("2025-04-23", TARGET))
    findings = node.get_volume_fields("findings")[2]
    messages = [finding["message"] for finding in findings if finding["code"] == "new_lesion"]
    assert node.get_volume_fields("suggestion")[2] == "possible new lesion, needs review"
    assert any("(1.73 mL) is new" in message for message in messages)
    assert any("(0.22 mL) is new" in message for message in messages) == (origin == "release 0.3.0")
