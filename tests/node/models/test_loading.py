import pytest

from node.models import loading
from node.settings import load_settings
from pipelines.errors import SetupError
from pipelines.inference.manifest import read_manifest
from pipelines.vocabulary import Role
from tests.support.environment import invoke_cli
from tests.support.networks import write_v2_model


@pytest.mark.slow
def test_self_test_pass_is_cached_until_library_version_changes(store, tmp_path, monkeypatch):
    assert invoke_cli("models", "add", write_v2_model(tmp_path / "custom", channels=["flair"])).exit_code == 0
    settings = load_settings(None).models
    model = loading.load_tumour_model(settings, "custom")
    assert (read_manifest(store / "custom").channels, loading.run_self_test(model, settings)) == ((Role.FLAIR,), True)
    monkeypatch.setattr("pipelines.inference.preprocessing.normalise_by_z_score", lambda image, _: -image)
    assert not loading.run_self_test(model, settings)
    monkeypatch.setattr(loading, "version", lambda _: "upgraded")
    with pytest.raises(SetupError, match="custom no longer"):
        loading.run_self_test(model, settings)


def test_self_test_checks_offline_models_against_recorded_outputs(models, monkeypatch):
    settings = load_settings(None).models
    assert [loading.run_self_test(model, settings) for model in (models.brain, models.tumour)] == [True, True]
    assert list(models.tumour.manifest.phantom_answers) == ["compact/all"]
    monkeypatch.setattr(loading, "version", lambda _: "upgraded")
    monkeypatch.setattr(models.brain, "predict", lambda images: images[0].with_array(images[0].array > 500))
    with pytest.raises(SetupError, match="deepbet no longer"):
        loading.run_self_test(models.brain, settings)
