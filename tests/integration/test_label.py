import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import requests
from PIL import Image

from calfuse import Classifier
from commands import ROOT, flags
from scans import asymmetric, dicom, save, write_nifti

pytestmark = pytest.mark.integration


@contextlib.contextmanager
def label_server(log, *options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, ROOT / "bundle" / "launch.py", "label", "--port", str(port), *options]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True) as server:
        try:
            deadline = time.monotonic() + 1200
            while "Uvicorn running" not in log.read_text():
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.5)

            def infer(path, **params):
                url = f"http://127.0.0.1:{port}/infer/calfuse_classification?output=json"
                files = {"file": (path.name, path.read_bytes())}
                return requests.post(url, {"params": json.dumps(params)}, files=files, timeout=300)

            yield infer
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGINT)


def assert_matches(answer, row):
    scores = {f"p_{item['label']}": item["score"] for item in answer["prediction"]}
    assert scores == pytest.approx(row.filter(like="p_").to_dict(), abs=1e-4)


@pytest.fixture
def files(tmp_path):
    Image.fromarray(asymmetric()).save(tmp_path / "a.png")
    deep = save(dicom(4000 - asymmetric(1).astype("uint16") * 9, "MONOCHROME1"), tmp_path / "a.dcm")
    return tmp_path / "a.png", deep, write_nifti(tmp_path / "a.nii.gz", [asymmetric(2), asymmetric(3)[::-1]])


def test_the_stock_app_serves_the_packaged_bundle(tmp_path, packaged, trained, files):
    expected = Classifier.load(trained).predict(files)
    with label_server(tmp_path / "log", "--stock", *flags(checkpoint=packaged)) as infer:
        assert_matches(infer(files[0]).json(), expected.iloc[0])
        assert_matches(infer(files[1]).json(), expected.iloc[1])
        assert_matches(infer(files[2], slice=1).json(), expected.iloc[3])


def test_our_app_adds_the_flags_and_takes_volumes(tmp_path, trained, files):
    Image.new("L", (30, 20), 255).save(tmp_path / "white.png")
    expected = Classifier.load(trained).predict([*files, tmp_path / "white.png"])
    with label_server(tmp_path / "log", *flags(checkpoint=trained)) as infer:
        answers = [infer(files[0]).json(), infer(files[1]).json(), *infer(files[2]).json()["slices"]]
        answers.append(infer(tmp_path / "white.png").json())
        refused = infer(files[2], slice=9)
    for answer, (_, row) in zip(answers, expected.iterrows(), strict=True):
        assert_matches(answer, row)
        assert (answer["defer"], answer["unfamiliar"]) == (row["defer"], row["unfamiliar"])
    assert refused.status_code == 400 and "no slice 9" in refused.text
