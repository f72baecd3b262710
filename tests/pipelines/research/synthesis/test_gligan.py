import shutil

import numpy as np
import pytest
import torch

from pipelines.research.cases import Dataset
from pipelines.research.synthesis.gligan import encoding, networks
from pipelines.research.synthesis.gligan.training import get_reconstruction_weight, load_or_train_gan
from pipelines.research.synthesis.run import create_exam_arrays
from pipelines.vocabulary import Role
from tests.support.cases import write_cases


@pytest.fixture
def cases(tmp_path):
    return write_cases(tmp_path / "cases", 3, size=72)


def test_noise_mask_covers_lesion_and_decays_with_distance():
    lesion, brain_mask = np.zeros((96,) * 3, bool), np.ones((96,) * 3, bool)
    lesion[0, 0, 0], brain_mask[48, 48, 48] = True, False
    small, large = (
        encoding.sample_noise_mask(lesion, brain_mask, np.full(3, 48), size, np.random.default_rng(0))
        for size in (28, 96)
    )
    shell = np.abs(np.linalg.norm(np.moveaxis(np.indices(lesion.shape), 0, -1) - 48, axis=-1) - 20) < 0.5
    assert (small[0, 0, 0], small[48, 48, 48]) == (True, False)
    assert [small[shell].mean(), large[shell].mean()] == pytest.approx(
        [83 / (base**20 + 82) for base in (1.3, 1.1)], abs=0.02
    )


def test_reconstruction_weight_follows_two_stage_schedule():
    assert [get_reconstruction_weight(progress) for progress in (0, 0.45, 1)] == pytest.approx([5, 1, 100])


@pytest.mark.slow
def test_full_preset_matches_paper_shapes():
    with torch.device("meta"):
        preset = networks.PRESETS["full"]
        assert networks.build_label_generator(preset, 4)(torch.zeros(2, 100)).shape == (2, 4, 64, 64, 64)
    assert networks.build_critic(5, preset.critic_features)(torch.zeros(1, 5, 96, 96, 96)).shape == (1, 1)


@pytest.mark.slow
def test_gligan_inpaints_held_out_tumour_and_reloads_checkpoint(cases, tmp_path):
    dataset, cpu = Dataset.from_directory(cases), torch.device("cpu")
    gan, report = load_or_train_gan(dataset, tmp_path / "gan", "small", 12, cpu, print)
    assert report["error_trained"] < 0.45 * report["error_untrained"]
    host, rng = dataset.read_case(dataset.cases[0]), np.random.default_rng(0)
    exam = create_exam_arrays(host, host.nonzero_mask)
    lesion = next(filter(lambda labels: labels is not None, (gan.insert_lesion(exam, host, rng) for _ in range(20))))
    assert exam.images[Role.FLAIR][lesion > 0].mean() > 3
    shutil.rmtree(cases)
    assert load_or_train_gan(dataset, tmp_path / "gan", "small", 12, cpu, print)[1] == report
