import sys

import numpy as np
import pandas as pd
import pytest
import torch

from calfuse import CalfuseError
from calfuse.inference import runtime
from calfuse.networks.folding import for_prediction
from calfuse.runs import load_model
from commands import calfuse, refusal


@pytest.fixture(scope="module")
def model(trained):
    return for_prediction(load_model(trained), "cpu")


@pytest.mark.integration
@torch.no_grad()
def test_the_shipped_model_gives_the_same_outputs_in_order_and_sends_no_telemetry():
    model = for_prediction(load_model(), "cpu")
    size = model.describe().image_size
    images = torch.rand(3, 3, size, size, generator=torch.Generator().manual_seed(0))
    converted = runtime.with_runtime(model, "auto", "float32", runtime.LEAST_SLICES)
    assert converted is not model and sys.modules["openvino_telemetry"] is None
    for batch in (images, images[:1], images[:1, :, :64, :64]):
        torch.testing.assert_close(converted.outputs(batch), model.outputs(batch), atol=1e-3, rtol=1e-3)


def test_predict_writes_the_same_table_with_either_runtime(tmp_path, trained, other_phantoms):
    for name in ("auto", "openvino"):
        settings = {"checkpoint": trained, "dataset_dir": other_phantoms, "show_images": False, "device": "cpu"}
        printed = calfuse("predict", **settings, runtime=name, output_dir=tmp_path / name)
        assert ("through OpenVINO" in printed) == (name == "openvino")
    plain, fast = (pd.read_csv(tmp_path / name / "predictions.csv") for name in ("auto", "openvino"))
    np.testing.assert_allclose(fast.filter(regex="^p_"), plain.filter(regex="^p_"), atol=1e-4)
    assert list(fast) == list(plain) and fast["prediction"].equals(plain["prediction"])


def test_a_conversion_that_changes_the_answers_is_never_used(model, monkeypatch):
    outputs = model.outputs
    monkeypatch.setattr(model, "outputs", lambda x: outputs(-x if torch.jit.is_tracing() else x))
    assert runtime.with_runtime(model, "auto", "float32", 10**6) is model
    with pytest.raises(CalfuseError, match="differ from PyTorch's.*--runtime torch"):
        runtime.with_runtime(model, "openvino", "float32", 1)


def test_without_the_extra_only_asking_for_it_is_an_error(tmp_path, model, trained, other_phantoms, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert runtime.with_runtime(model, "auto", "float32", 10**6) is model
    settings = {"checkpoint": trained, "dataset_dir": other_phantoms, "output_dir": tmp_path}
    assert "[fast]" in refusal("evaluate", **settings, runtime="openvino")
