import os
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from tqdm import tqdm

from calfuse import processes
from calfuse.inference.model import Model
from calfuse.inference.onnx_network import OnnxNetwork
from calfuse.inference.torch_network import TorchNetwork
from calfuse.runs.onnx_export import add_graph
from calfuse.runs.runtime import open_network
from calfuse.scans.catalog.sources import find_unlabelled
from calfuse.scans.catalog.studies import find_studies
from calfuse.scans.phantoms import CLASSES, phantom
from calfuse.studies.verdicts import study_loop
from commands import calfuse, flags, python, refusal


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


def test_both_runtimes_give_the_shipped_models_outputs_whatever_the_batch():
    in_onnx, in_torch = (open_network(runtime=name) for name in ("onnx", "torch"))
    found, expected = in_onnx(squares(224)), in_torch(squares(224))
    assert isinstance(in_onnx, OnnxNetwork) and in_onnx.info == in_torch.info and found.keys() == expected.keys()
    for name, alone in in_onnx(squares(224)[2:3]).items():
        np.testing.assert_allclose(found[name], expected[name], atol=2e-3, rtol=1e-4)
        np.testing.assert_array_equal(alone, found[name][2:3])


def test_both_runtimes_and_the_config_write_the_same_tables(tmp_path, outliner, studies):
    (tmp_path / "nothing.yaml").write_text("batch_size: 16")
    ways = {"onnx": {}, "torch": {"runtime": "torch"}, "config": {"overlay": tmp_path / "nothing.yaml"}}
    for name, settings in ways.items():
        calfuse("predict", checkpoint=outliner, dataset_dir=studies, output_dir=tmp_path / name, **settings)
    for table in ("scans.csv", "lesions.csv", "predictions.csv"):
        assert (tmp_path / "torch" / table).read_text() == (tmp_path / "config" / table).read_text()
        pd.testing.assert_frame_equal(*(pd.read_csv(tmp_path / name / table) for name in ("onnx", "torch")), atol=1e-4)


def test_with_a_graph_predict_imports_no_framework_and_starts_no_telemetry(tmp_path, outliner, studies):
    words = ["predict", *flags(checkpoint=outliner, dataset_dir=studies, output_dir=tmp_path, device="cpu")]
    code = f"import sys; from calfuse.cli import main; assert not main({words}); print(*sys.modules)"
    (scratch := tmp_path / "scratch").mkdir()
    variables = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    done = python("-c", code, env=variables | {"TMPDIR": str(scratch)})
    assert not {"torch", "timm", "monai", "ignite", "sklearn", "tensorboard", "scipy.stats"} & set(done.stdout.split())
    assert not list(scratch.iterdir())  # ONNX Runtime's telemetry would keep its session there.
    assert "onnxruntime" in done.stdout.split() and len(pd.read_csv(tmp_path / "scans.csv")) == 3
    assert not done.stderr  # No bar, since that is no terminal.


def test_two_studies_are_in_work_at_once_unless_they_are_large(studies, monkeypatch):
    monkeypatch.setattr(study_loop, "cores", lambda: 2)
    batches, meeting = [[study] for study in find_studies(find_unlabelled(studies))][:2], threading.Barrier(2)
    assert list(study_loop.prefetched(lambda batch: (meeting.wait(30), batch)[1], batches)) == batches
    monkeypatch.setattr(study_loop, "_MAX_VOXELS", 1000)
    begun = []
    next(results := study_loop.prefetched(begun.append, batches))
    results.close()
    assert begun == batches[:1]


def test_a_log_gets_the_time_left_every_half_minute(monkeypatch, capsys):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr("tqdm.std.time", lambda: clock.seconds)
    with tqdm(total=10, **processes.bar_options()) as bar:
        for clock.seconds, is_written in ((10, False), (40, True), (50, False)):
            bar.update()
            assert ("2/10 [00:40<02:40" in capsys.readouterr().err) == is_written


def test_a_graph_holds_no_weights_and_serves_only_the_checkpoint_that_it_was_made_from(tmp_path, outliner, trained):
    for name in ("model.pt", "model.onnx"):
        shutil.copy(outliner / name, tmp_path)
    content = (tmp_path / "model.onnx").read_bytes()
    weights = [tensor for tensor in torch.load(tmp_path / "model.pt").values() if tensor.ndim == 4]
    assert weights and not any(tensor.numpy().tobytes() in content for tensor in weights)
    assert isinstance(open_network(tmp_path), OnnxNetwork)

    damaged = bytearray(content)
    damaged[len(content) // 2] ^= 0x7F
    (tmp_path / "model.onnx").write_bytes(damaged)
    assert isinstance(open_network(tmp_path), TorchNetwork)

    # This graph would read its weights from whatever is now called model.pt.
    (tmp_path / "old.onnx").write_bytes(content)
    (tmp_path / "model.pt").rename(tmp_path / "old.pt")
    assert isinstance(open_network(tmp_path / "old.pt"), TorchNetwork)

    (tmp_path / "model.onnx").write_bytes(content)
    shutil.copy(trained / "model.pt", tmp_path)
    assert isinstance(open_network(tmp_path), TorchNetwork)


@pytest.mark.graph
def test_calibrate_writes_a_graph_with_its_new_calibration(tmp_path, trained, phantoms):
    calfuse("calibrate", checkpoint=trained, dataset_dir=phantoms, output_dir=tmp_path)
    in_onnx, in_torch, before = (
        open_network(tmp_path, runtime="onnx"),
        open_network(tmp_path, runtime="torch"),
        open_network(trained),
    )
    np.testing.assert_allclose(in_onnx(squares(64))["logits"], in_torch(squares(64))["logits"], atol=1e-4)
    assert np.abs(in_onnx(squares(64))["logits"] - before(squares(64))["logits"]).max() > 0.01


def test_an_export_that_changes_the_answers_is_never_used(tmp_path, outliner, studies, monkeypatch, caplog):
    outputs = Model.outputs
    monkeypatch.setattr(Model, "outputs", lambda self, x: outputs(self, -x if torch.jit.is_tracing() else x))
    add_graph(Path(shutil.copy(outliner / "model.pt", tmp_path)))
    assert "differs from the model" in caplog.text and os.listdir(tmp_path) == ["model.pt"]
    assert isinstance(open_network(tmp_path), TorchNetwork)
    settings = {"checkpoint": tmp_path, "dataset_dir": studies, "output_dir": tmp_path / "out"}
    assert "no matching model.onnx" in refusal("predict", **settings, runtime="onnx")


def test_linked_files_load_and_overwriting_them_leaves_a_loaded_model_alone(tmp_path, trained):
    (tmp_path / "snapshot").mkdir()
    for name, blob in (("model.pt", tmp_path / "1f3a"), ("model.onnx", tmp_path / "9c2e")):
        (tmp_path / "snapshot" / name).symlink_to(shutil.copy(trained / name, blob))
    network = open_network(tmp_path / "snapshot", runtime="onnx")
    with (tmp_path / "1f3a").open("r+b") as file:
        file.write(bytes((tmp_path / "1f3a").stat().st_size))
    np.testing.assert_array_equal(network(squares(64))["logits"], open_network(trained)(squares(64))["logits"])


@pytest.mark.parametrize("command", ["predict", "evaluate"])
def test_onnx_on_a_gpu_is_refused(tmp_path, studies, command):
    assert "only on a CPU" in refusal(command, dataset_dir=studies, output_dir=tmp_path, runtime="onnx", device="cuda")
