"""Two CPU processes over gloo on loopback."""

import json
import os
import socket

import pandas as pd
import pytest
import torch

from calfuse.runs.checkpoint import read_description
from commands import TINY, bundle_run, calfuse, python
from generated import write_studies

pytestmark = pytest.mark.integration


def torchrun(arguments, **options):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
    return python(*launcher, *arguments, env=os.environ | {"GLOO_SOCKET_IFNAME": loopback}, **options)


@pytest.mark.parametrize("batch_size", [3, 64], ids=["uneven shares", "one process idle"])
def test_evaluation_equals_a_single_process(tmp_path, trained, other_phantoms, batch_size):
    settings = {"checkpoint": trained, "dataset_dir": other_phantoms, "batch_size": batch_size, "device": "cpu"}
    calfuse("evaluate", **settings, output_dir=tmp_path / "one")
    torchrun(bundle_run("evaluation", "evaluate.yaml", **settings), cwd=tmp_path)
    (two,) = (tmp_path / "runs").iterdir()
    pd.testing.assert_frame_equal(
        *(pd.read_csv(at / "predictions.csv") for at in (tmp_path / "one", two)), atol=1e-3, rtol=0
    )
    ours, theirs = (json.loads((at / "metrics.json").read_text())["engine"] for at in (tmp_path / "one", two))
    assert ours == pytest.approx(theirs, abs=1e-5)


def test_training_has_one_writer_and_resumes_exactly(tmp_path, phantoms):
    def train(name, **settings):
        recipe = TINY | {"dataset_dir": phantoms, "batch_size": 4, "output_dir": tmp_path / name} | settings
        return torchrun(bundle_run("training", "train.yaml", **recipe)).stdout

    assert train("whole", epochs=2).count("Epoch 2:") == 1
    assert len(list((tmp_path / "whole").glob("events*"))) == 1
    train("resumed")
    train("resumed", epochs=2, resume=True)
    whole, resumed = (torch.load(tmp_path / name / "last.pt")["state"]["network"] for name in ("whole", "resumed"))
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)

    calfuse("evaluate", checkpoint=tmp_path / "whole", split="validation", output_dir=tmp_path / "check", device="cpu")
    alone = json.loads((tmp_path / "check" / "metrics.json").read_text())["nll"]
    assert read_description(tmp_path / "whole" / "model.pt").validation["nll"] == pytest.approx(alone, abs=1e-5)


def test_prediction_shares_out_studies_and_equals_a_single_process(tmp_path, outliner):
    settings = {"checkpoint": outliner, "dataset_dir": write_studies(tmp_path / "in"), "device": "cpu"}
    calfuse("predict", **settings, output_dir=tmp_path / "one")
    torchrun(bundle_run("inference", "inference.yaml", **settings, output_dir=tmp_path / "two"))
    for table in ("scans.csv", "lesions.csv", "predictions.csv"):
        pd.testing.assert_frame_equal(*(pd.read_csv(tmp_path / at / table) for at in ("one", "two")), atol=1e-3, rtol=0)
