import os
import shutil
import threading

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch

from calfuse import Classifier
from calfuse.catalog.sources import find_unlabelled
from calfuse.catalog.studies import find_studies
from calfuse.inference import overlapping
from calfuse.inference.description import Description
from calfuse.inference.in_torch import TorchNetwork
from calfuse.inference.model import Model
from calfuse.phantoms import CLASSES, phantom
from calfuse.report import meter
from calfuse.runtime.choosing import Running
from calfuse.runtime.converting import graph_of
from calfuse.runtime.in_onnx import OnnxNetwork
from commands import calfuse, flags, python, refusal

CONVERTING = "Converting the model"


def squares(size):
    return np.stack([phantom(label, 5, size=size) for label in CLASSES]) / np.float32(255)


@pytest.fixture(scope="module")
def studies(tmp_path_factory):
    """Three volumes, of which two have a lesion."""
    folder = tmp_path_factory.mktemp("studies")
    for seed in range(3):
        free, tumor = (phantom(label, seed, size=96).T.astype(np.int16) for label in ("no_tumor", "glioma"))
        voxels = np.stack([free] * 5 + [tumor if seed else free] * 3 + [free] * 4, -1)
        nibabel.save(nibabel.Nifti1Image(voxels, np.diag([-2.2, -2.2, 12.5, 1])), folder / f"{seed}.nii.gz")
    return folder


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "calfuse" / "graphs"


def test_both_runtimes_give_the_shipped_models_outputs_whatever_the_batch():
    in_onnx, in_torch = (Running(runtime=name).network() for name in ("onnx", "torch"))
    found, expected = in_onnx(squares(224)), in_torch(squares(224))
    assert isinstance(in_onnx, OnnxNetwork) and in_onnx.facts == in_torch.facts and found.keys() == expected.keys()
    for name, alone in in_onnx(squares(224)[2:3]).items():
        np.testing.assert_allclose(found[name], expected[name], atol=2e-3, rtol=1e-4)
        np.testing.assert_array_equal(alone, found[name][2:3])


def test_both_runtimes_and_the_config_write_the_same_tables(tmp_path, locator, studies):
    (tmp_path / "nothing.yaml").write_text("batch_size: 3")
    ways = {"onnx": {}, "torch": {"runtime": "torch"}, "config": {"overlay": tmp_path / "nothing.yaml"}}
    for name, settings in ways.items():
        calfuse("predict", checkpoint=locator, dataset_dir=studies, output_dir=tmp_path / name, **settings)
    for table in ("scans.csv", "lesions.csv", "predictions.csv"):
        assert (tmp_path / "onnx" / table).read_text() == (tmp_path / "config" / table).read_text()
        pd.testing.assert_frame_equal(*(pd.read_csv(tmp_path / name / table) for name in ("onnx", "torch")), atol=1e-4)


def test_with_a_cached_graph_predict_imports_no_framework_and_starts_no_telemetry(tmp_path, locator, studies):
    Classifier.load(locator)
    words = ["predict", *flags(checkpoint=locator, dataset_dir=studies, output_dir=tmp_path, device="cpu")]
    code = f"import sys; from calfuse.cli import main; assert not main({words}); print(*sys.modules)"
    (scratch := tmp_path / "scratch").mkdir()
    variables = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    done = python("-c", code, env=variables | {"TMPDIR": str(scratch)})
    assert not {"torch", "timm", "monai", "ignite", "sklearn", "tensorboard", "scipy.stats"} & set(done.stdout.split())
    assert not list(scratch.iterdir())  # ONNX Runtime's telemetry would keep its session there.
    assert "onnxruntime" in done.stdout.split() and len(pd.read_csv(tmp_path / "scans.csv")) == 3
    assert not done.stderr  # No bar, since that is no terminal.


def test_a_graph_is_made_once_and_again_for_damage_or_other_weights(tmp_path, cache, locator, trained, studies):
    def predict(number):
        settings = {"dataset_dir": studies / "1.nii.gz", "output_dir": tmp_path / str(number), "show_images": False}
        printed = calfuse("predict", checkpoint=tmp_path / "model.pt", **settings)
        return CONVERTING in printed, (tmp_path / str(number) / "predictions.csv").read_text()

    shutil.copy(locator / "model.pt", tmp_path)
    converted, table = predict(0)
    assert converted and predict(1) == (False, table)
    (graph,) = cache.iterdir()
    content = bytearray(graph.read_bytes())
    content[len(content) // 2] ^= 0x7F
    graph.write_bytes(content)
    assert predict(2) == (True, table)
    shutil.copy(trained / "model.pt", tmp_path)
    converted, other = predict(3)
    assert converted and other != table


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, cache, locator, studies):
    cache.parents[1].write_text("A file, where the folder should be.")
    printed = calfuse("predict", checkpoint=locator, dataset_dir=studies, output_dir=tmp_path / "out")
    assert "cannot be kept" in printed and len(pd.read_csv(tmp_path / "out" / "scans.csv")) == 3


def test_a_conversion_that_changes_the_answers_is_never_used(tmp_path, cache, locator, studies, monkeypatch):
    outputs = Model.outputs
    monkeypatch.setattr(Model, "outputs", lambda self, x: outputs(self, -x if torch.jit.is_tracing() else x))
    assert isinstance(Running(locator).network(), TorchNetwork) and not cache.exists()
    settings = {"checkpoint": locator, "dataset_dir": studies, "output_dir": tmp_path / "out"}
    assert "its conversion moved the output" in refusal("predict", **settings, runtime="onnx")
    assert "runtime is torch" in refusal("predict", **settings, runtime="torch", precision="int8")


def test_8_bits_keep_the_small_channels_beside_a_huge_one():
    """With one scale for all channels, everything but the huge one would round to 0."""

    class Uneven(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.wide, self.head = torch.nn.Linear(128, 128), torch.nn.Linear(128, 4)
            self.register_buffer("gain", torch.ones(128).index_fill(0, torch.tensor(7), 300))
            self.wide.weight.data /= self.gain

        def forward(self, image):
            return self.head(self.wide(image.reshape(len(image), -1, 128) * self.gain).mean(1))

    torch.manual_seed(0)
    model = Model(Uneven(), Description("uneven", list(CLASSES), 64)).eval()
    graphs = [graph_of(model, precision) for precision in ("float32", "int8")]
    exact, rounded = (OnnxNetwork(graph, lambda: None)(squares(64))["features"] for graph in graphs)
    assert b"DynamicQuantizeMatMul" in graphs[1] and 0 < np.abs(rounded - exact).max() < 0.05 * np.abs(exact).max()


def test_two_studies_are_in_work_at_once_unless_they_are_large(studies, monkeypatch):
    monkeypatch.setattr(overlapping, "cores", lambda: 2)
    batches, meeting = [[study] for study in find_studies(find_unlabelled(studies))][:2], threading.Barrier(2)
    assert list(overlapping.overlapped(lambda batch: (meeting.wait(30), batch)[1], batches)) == batches
    monkeypatch.setattr(overlapping, "_MOST_VOXELS", 1000)
    begun = []
    next(results := overlapping.overlapped(begun.append, batches))
    results.close()
    assert begun == batches[:1]


def test_a_log_gets_the_time_left_in_place_of_a_bar(monkeypatch, caplog, capsys):
    clock = iter([0, 30, 90])
    monkeypatch.setattr(meter, "monotonic", lambda: next(clock))
    progress = meter.Meter(10)
    with caplog.at_level("INFO", "calfuse"):
        progress.update(1)
        progress.update(1)
    assert caplog.messages == ["2 of 10 studies are done. Time left: about 06:00."] and not capsys.readouterr().err
