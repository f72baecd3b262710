"""Aligns a patient's results to a common frame of reference."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from db.documents import AlignmentContent
from db.tables import Alignment, Result
from node.records.result_files import load_segmentation
from node.site import Site
from pipelines.dicom.series import group_by
from pipelines.imaging.volume import Array
from pipelines.longitudinal.alignment import align_visits


@dataclass(frozen=True, eq=False)
class AlignedResult:
    """A result and its rigid transform from a frame of reference."""

    result: Result
    frame: int
    """The ID of the result that defines the frame: the patient's first, unless registration fails."""
    from_frame: Array
    """The 4x4 matrix from the frame's patient coordinates to the result's."""


def align_results(site: Site, results: Sequence[Result]) -> list[AlignedResult]:
    """Align `results`, which must be in date order. Each registration is computed once and stored.

    An exam that no longer registers to the first, as after years of treatment, is aligned through the preceding one. An
    exam that aligns with no frame starts a new frame, and one that aligns with two frames merges them.
    """
    load_cached = lru_cache(maxsize=3)(lambda result: load_segmentation(site, result))

    def align_to_frame(frame: list[AlignedResult], result: Result) -> Array | None:
        for earlier in dict.fromkeys([frame[0], frame[-1]]):
            key = earlier.result.automatic_result.id, result.automatic_result.id
            with site.database.begin_read() as session:
                alignment = session.get(Alignment, key)
            if alignment is None:
                matrix = align_visits(load_cached(earlier.result), load_cached(result))
                alignment = Alignment(earlier_id=key[0], later_id=key[1])
                alignment.content = AlignmentContent(matrix=None if matrix is None else matrix.tolist())
                with site.database.begin_write() as session:
                    _store_alignment(session, alignment)
            if alignment.content.matrix:
                return np.asarray(np.array(alignment.content.matrix) @ earlier.from_frame)
        return None

    aligned_results: list[AlignedResult] = []
    for result in results:
        frames = group_by(aligned_results, lambda aligned: aligned.frame)
        matrices = {frame[0].frame: matrix for frame in frames if (matrix := align_to_frame(frame, result)) is not None}
        first_frame, matrix = next(iter(matrices.items()), (result.id, np.eye(4)))
        for index, old in enumerate(aligned_results):
            if old.frame in matrices:
                from_frame = old.from_frame @ np.linalg.inv(matrices[old.frame]) @ matrix
                aligned_results[index] = AlignedResult(old.result, first_frame, from_frame)
        aligned_results.append(AlignedResult(result, first_frame, matrix))
    return aligned_results


def _store_alignment(session: Session, alignment: Alignment) -> None:
    """Store `alignment`, unless one of its results has been erased since it was read."""
    if session.scalar(select(func.count()).where(Result.id.in_([alignment.earlier_id, alignment.later_id]))) == 2:
        session.merge(alignment)
