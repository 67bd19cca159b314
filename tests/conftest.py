import hashlib
import logging.config
import os
import pickle
from dataclasses import astuple
from pathlib import Path
from unittest import mock

import absl.logging  # noqa: F401  TensorBoard would import it later, in the middle of a test.
import numpy as np
import pytest
import yaml
from hypothesis import HealthCheck, Phase, settings

from calfuse.scans.phantoms import write_phantoms
from calfuse.scans.preprocessing.cleaning import shading
from calfuse.studies.measuring.registration import align
from commands import ROOT, TINY, calfuse
from generated import write_heads

settings.register_profile(
    "quick",
    phases=[Phase.explicit, Phase.generate],
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def no_foreign_log_handlers():
    """Loading logging.conf closes every handler. With the output redirected, absl's would close pytest's stream."""
    logging.config.dictConfig({"version": 1, "disable_existing_loggers": False})


@pytest.fixture(scope="session", autouse=True)
def each_head_measured_once():
    """Many tests judge the same drawn head, and its alignment and its shading depend on nothing but the scan."""

    def remembered(function):
        known = {}

        def recall(*arguments):
            plain = [np.ascontiguousarray(one) if isinstance(one, np.ndarray) else astuple(one) for one in arguments]
            if (key := hashlib.sha256(pickle.dumps(plain)).digest()) not in known:
                known[key] = function(*arguments)
            return known[key]

        return recall

    with (
        mock.patch("calfuse.studies.verdicts.judge.align", remembered(align)),
        mock.patch("calfuse.scans.preprocessing.cleaning.shading", remembered(shading)),
    ):
        yield


@pytest.fixture(autouse=True)
def no_drawing(request, monkeypatch):
    """Rendering and exporting are most of a small run's time, so only the shared runs and marked tests do them."""
    if not request.node.get_closest_marker("graph"):
        monkeypatch.setattr("calfuse.workflows.training.add_graph", lambda checkpoint: None)
        monkeypatch.setattr("calfuse.workflows.calibrating.add_graph", lambda checkpoint: None)
    if not request.node.get_closest_marker("figures"):
        monkeypatch.setattr("calfuse.report.page._save", lambda plot, folder: "")
        monkeypatch.setattr("calfuse.handlers.TensorBoardFigures._draw", lambda self, engine: None)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("CALFUSE_DATA"):
        pytest.skip("CALFUSE_DATA is not set")
    return Path(os.environ["CALFUSE_DATA"])


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    """A table of 24 patients with two slices each, beside their class folders."""
    return write_phantoms(tmp_path_factory.mktemp("phantoms"), range(24))


@pytest.fixture(scope="session")
def other_phantoms(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("others"), range(100, 108))


@pytest.fixture(scope="session")
def trained(tmp_path_factory, phantoms):
    """The folder of a small fusion run that has a test split, a temperature and mirror averaging."""
    folder = tmp_path_factory.mktemp("trained") / "run"
    recipe = TINY | {
        "architecture": "test_resnet+test_convnext",
        "test_fraction": 0.17,
        "validation_fraction": 0.3,
        "batch_size": 4,
    }
    recipe |= {"epochs": 4, "learning_rate": 1e-3}
    calfuse("train", **recipe, dataset_dir=phantoms, output_dir=folder, temperature_scaling=True, mirror_average=True)
    return folder


@pytest.fixture(scope="session")
def packaged(tmp_path_factory, trained):
    folder = tmp_path_factory.mktemp("packaged")
    calfuse("evaluate", checkpoint=trained, split="test", output_dir=folder / "test", show_images=False)
    bundle = folder / "calfuse_classification"
    extras = {"metrics": folder / "test" / "metrics.json", "weights_url": (bundle / "models").as_uri()}
    calfuse("package", checkpoint=trained, output_dir=folder, **extras)
    return bundle


@pytest.fixture(scope="session")
def outliner(tmp_path_factory):
    """The folder of a small run of the shipped model's recipe, which finds the lesions of `generated.head`."""
    folder = tmp_path_factory.mktemp("outliner")
    recipe = yaml.safe_load((ROOT / "configs" / "outline.yaml").read_text())
    recipe["train#augmentations"] = [step for step in recipe["train#augmentations"] if ".augment." in step["_target_"]]
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe | {"imitations": None, "views": 1}, sort_keys=False))
    settings = TINY | {"architecture": "test_resnet+test_vit", "epochs": 5, "learning_rate": 3e-3, "batch_size": 8}
    settings |= {"validation_fraction": 0.2, "split_by": "image", "dataset_dir": write_heads(folder / "heads", 100)}
    calfuse("train", **settings, output_dir=folder / "run", overlay=folder / "recipe.yaml")
    return folder / "run"
