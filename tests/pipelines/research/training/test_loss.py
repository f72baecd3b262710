import pytest
import torch
from torch.nn.functional import one_hot

from pipelines.research.training.loss import compute_loss, compute_volume_inconsistency


def create_classes(*ce_slice_counts):
    return torch.stack([(torch.arange(16) < count).view(-1, 1, 1).expand(16, 16, 16) * 2 for count in ce_slice_counts])


def create_logits(classes):
    return one_hot(classes, 3).movedim(-1, 1) * 20.0


def test_loss_is_zero_only_for_reference_labels():
    classes = create_classes(4, 4)
    weights = torch.ones(classes.shape)
    outputs = [create_logits(classes), create_logits(classes[:, 1::2, 1::2, 1::2])]
    assert compute_loss(outputs, classes, weights, is_paired=True) == pytest.approx(0, abs=1e-4)
    assert compute_loss([create_logits(create_classes(4, 5))], classes, weights, is_paired=False) > 1


def test_volume_inconsistency_has_gradient_only_for_coarse_view():
    assert compute_volume_inconsistency(create_logits(create_classes(4, 6))) == pytest.approx(512 / 3160 / 2)
    logits = (create_logits(create_classes(4, 6)) / 10).requires_grad_()
    compute_volume_inconsistency(logits).backward()
    assert not logits.grad[0].any()
    assert logits.grad[1, 2].sum() > 0
