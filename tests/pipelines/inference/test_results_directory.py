import pytest

from pipelines.errors import UnusableInputError
from pipelines.inference.results_directory import create_manifest
from tests.support.networks import write_v2_model


@pytest.mark.parametrize(
    ("plans", "channels", "labels", "cause"),
    [
        ({"channels": ["MRI"]}, [], {}, 'channel "MRI" is not mapped'),
        ({}, ["t1", "t2"], {}, "takes 4 channels"),
        ({"channels": ["T1", "T1w"]}, [], {}, "a different one"),
        ({"labels": {"background": 0, "tumour": 1}}, [], {}, r'label 1 "tumour" is not mapped. Add --label 1=ce'),
        ({}, [], {"7": "ce"}, 'no label "7"'),
        ({}, [], {"1": "none", "Enhancing_Tumour": "none"}, "at least one channel and one label"),
    ],
)
def test_create_manifest_refuses_unmapped_names(tmp_path, plans, channels, labels, cause):
    with pytest.raises(UnusableInputError, match=cause):
        create_manifest(write_v2_model(tmp_path / "model", **plans), channels, labels, name="test")
