import json
import os
import re
import shutil
import sysconfig
import tomllib
import zipfile

import jsonschema
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from monai.bundle import ConfigWorkflow, download_large_files
from packaging.requirements import Requirement

from calfuse import Classifier, __version__
from calfuse.inference.model import Model
from calfuse.runs import load_model
from calfuse.runs.checkpoint import save_model
from calfuse.transforms import LoadSliced
from commands import ROOT, calfuse, python, refusal


def onnx_function(path, output="pred"):
    session = onnxruntime.InferenceSession(path)
    return lambda images: torch.from_numpy(session.run([output], {"image": images.numpy()})[0])


def test_the_zip_has_the_zoos_files_and_nothing_private(packaged, trained, phantoms):
    with zipfile.ZipFile(packaged.with_suffix(".zip")) as archive:
        files = {name.removeprefix(f"{packaged.name}/"): archive.read(name) for name in archive.namelist()}
    zoo = "LICENSE configs/metadata.json configs/inference.json configs/train.yaml docs/README.md docs/data_license.txt"
    assert {*zoo.split(), "models/model.pt", "models/model.ts", "models/model.onnx", "large_files.yml"} <= set(files)
    del files["large_files.yml"]  # It has the address that the user gave.
    assert not [name for name in files if name.endswith((".csv", ".npz", ".pyc"))]
    for private in (trained.parent, phantoms.parent, ROOT / "custom", sysconfig.get_path("purelib"), "phantom 1"):
        assert not [name for name, content in files.items() if str(private).encode() in content]
    assert json.loads(files["configs/metadata.json"])["network_data_format"]["inputs"]["image"]["spatial_shape"] == [
        64,
        64,
    ]
    nll = json.loads((packaged.parent / "test" / "metrics.json").read_text())["nll"]
    assert f"{nll:.4f}" in files["docs/README.md"].decode()


@torch.no_grad()
def test_exports_take_any_batch_size(packaged):
    images = torch.randn(5, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    expected = load_model(packaged / "models")(images)
    for exported in (
        torch.jit.load(packaged / "models" / "model.ts"),
        onnx_function(packaged / "models" / "model.onnx"),
    ):
        torch.testing.assert_close(exported(images), expected, atol=1e-4, rtol=0)


def test_an_export_that_differs_leaves_no_bundle(tmp_path, trained, monkeypatch):
    outputs = Model.outputs

    def traced_wrongly(self, image):
        found = outputs(self, image)
        return found | {"logits": found["logits"] + 2e-4 * torch.jit.is_tracing()}

    monkeypatch.setattr(Model, "outputs", traced_wrongly)
    assert "model.onnx differs" in refusal("package", checkpoint=trained, output_dir=tmp_path)
    assert not list(tmp_path.iterdir())


def test_monai_restores_the_published_weights_and_notices_changed_ones(tmp_path, packaged):
    shutil.copytree(packaged, tmp_path / "bundle", ignore=shutil.ignore_patterns("models", "calfuse"))
    download_large_files(tmp_path / "bundle")
    for name in ("model.pt", "model.ts", "model.onnx"):
        assert (tmp_path / "bundle" / "models" / name).read_bytes() == (packaged / "models" / name).read_bytes()
    (tmp_path / "bundle" / "models" / "model.pt").write_bytes(b"other")
    with pytest.raises(Exception, match="sha256"):
        download_large_files(tmp_path / "bundle")


def test_another_models_results_stay_off_the_card(tmp_path, trained, packaged):
    metrics = json.loads((packaged.parent / "test" / "metrics.json").read_text())
    (tmp_path / "m.json").write_text(json.dumps(metrics | {"model": "other"}))
    assert "of this checkpoint" in refusal(
        "package", checkpoint=trained, metrics=tmp_path / "m.json", output_dir=tmp_path
    )


def test_the_metadata_fits_the_zoos_schema_and_lists_every_dependency(packaged, real_data):
    metadata = packaged / "configs" / "metadata.json"
    schema = json.loads((real_data / "meta_schema_20240725.json").read_bytes())
    jsonschema.validate(json.loads(metadata.read_bytes()), schema)
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    listed = {*json.loads(metadata.read_bytes())["required_packages_version"], "monai", "numpy", "torch"}
    assert listed == {Requirement(line).name for line in declared}


ZOO_CHECKS = """
import os, sys, torch
from monai import bundle
root, out, data = sys.argv[1:]
sys.path.insert(0, root)
files = {"meta_file": f"{root}/configs/metadata.json", "config_file": f"{root}/configs/inference.json"}
files["bundle_root"] = root
bundle.download_large_files(root)
bundle.verify_net_in_out("network_def", device="cpu", **files)
bundle.ckpt_export("network_def", filepath=f"{out}/exported.ts", ckpt_file=f"{root}/models/model.pt", **files)
assert bundle.create_workflow(workflow_type="inference", **files).check_properties() == []
bundle.run("inference", config_file=f"{root}/configs/inference.json", dataset_dir=data, output_dir=out)
loaded = bundle.load(os.path.basename(root), bundle_dir=os.path.dirname(root), workflow_type="inference", device="cpu")
torch.save(loaded.eval()(torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))), "loaded.pt")
where = {"name": os.path.basename(root), "bundle_dir": os.path.dirname(root), "device": "cpu"}
images = torch.randn(2, 3, 64, 64)
scripted, metadata, _ = bundle.load(**where, load_ts_module=True)
for network in (bundle.load(**where), scripted):
    torch.testing.assert_close(network(images), loaded(images), atol=1e-4, rtol=0)
assert metadata["name"] == "calfuse classification"
assert sys.modules["calfuse"].__file__.startswith(root)
"""


@pytest.mark.integration
def test_monais_own_tools_work_with_calfuse_not_installed(tmp_path, packaged, trained, other_phantoms):
    # -S skips the .pth file through which the checkout is installed.
    bare = os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")}
    python("-B", "-S", "-c", ZOO_CHECKS, packaged, tmp_path, other_phantoms, cwd=tmp_path, env=bare)
    expected = Classifier.load(trained).predict(other_phantoms).filter(like="p_")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "predictions.csv").filter(like="p_"), expected, atol=1e-4)
    image = LoadSliced("image", 64)({"image": pd.read_csv(tmp_path / "predictions.csv")["path"][0]})[
        "image"
    ].as_tensor()
    scripted = torch.jit.load(tmp_path / "exported.ts")(image[None]).softmax(1)
    assert scripted[0].tolist() == pytest.approx(expected.iloc[0].tolist(), abs=1e-4)
    noise = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(torch.load(tmp_path / "loaded.pt"), load_model(trained)(noise), atol=1e-4, rtol=0)


@pytest.mark.integration
def test_a_model_that_outlines_also_exports_its_map(tmp_path, outliner):
    calfuse("package", checkpoint=outliner, output_dir=tmp_path)
    models, images = tmp_path / "calfuse_classification" / "models", torch.randn(5, 3, 64, 64)
    expected = load_model(outliner).outputs(images)["map"].sigmoid().detach()
    for exported in (
        torch.jit.load(models / "map.ts"),
        lambda batch: onnx_function(models / "model.onnx", "map")(batch).sigmoid(),
    ):
        torch.testing.assert_close(exported(images), expected, atol=1e-4, rtol=0)


def test_results_from_before_a_new_rule_stay_off_the_card(tmp_path, trained, packaged):
    model = load_model(trained)
    save_model(model.with_description(rule={"even_at": 3}), tmp_path / "model.pt")
    metrics = packaged.parent / "test" / "metrics.json"
    assert "of this checkpoint" in refusal("package", checkpoint=tmp_path, metrics=metrics, output_dir=tmp_path / "out")


def test_the_metadata_is_of_the_packaged_model(packaged, trained):
    metadata = json.loads((packaged / "configs" / "metadata.json").read_bytes())
    test = json.loads((packaged.parent / "test" / "metrics.json").read_bytes())
    assert (metadata["version"], list(metadata["changelog"]), metadata["authors"]) == ("0.1.0", ["0.1.0"], "Not stated")
    assert metadata["eval_metrics"]["validation_nll"] == load_model(trained).describe().validation["nll"]
    assert metadata["eval_metrics"]["test_nll"] == test["nll"]


def test_the_packaged_training_config_repeats_the_run(tmp_path, packaged, trained, phantoms):
    workflow = ConfigWorkflow(str(packaged / "configs" / "train.json"), dataset_dir=phantoms, output_dir=tmp_path)
    workflow.initialize()
    assert workflow.check_properties() == []
    workflow.run()
    torch.testing.assert_close(load_model(tmp_path).network.state_dict(), load_model(trained).network.state_dict())


def test_every_file_that_names_the_version_has_todays():
    for name in ("configs/metadata.json", "bundle/deploy/app.yaml", "bundle/deploy/requirements.txt", "CHANGELOG.md"):
        assert re.search(r"\d\.\d\.\d", (ROOT / name).read_text().replace("0.8.1", ""))[0] == __version__, name
