import contextlib
import io
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pydicom
import pytest
import requests
import SimpleITK
from PIL import Image
from scipy.ndimage import rotate

from calfuse import Classifier
from calfuse.runs.checkpoint import read_description
from commands import ROOT, TINY, calfuse, flags, python
from generated import asymmetric, dicom, enhanced, lesion_stack, save, write_heads, write_nifti, write_series

pytestmark = pytest.mark.integration


ORTHANC = shutil.which("Orthanc", path=f"{os.environ['PATH']}:/usr/sbin")
# What dcmqi, which makes Label's SEG, asks of a header.
COMPLETE = {"StudyDate": "20240101", "StudyTime": "120000", "StudyID": "1", "SeriesNumber": 1, "InstanceNumber": 1}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextlib.contextmanager
def orthanc(folder):
    """A DICOMweb server that answers only this machine."""
    folder.mkdir()
    settings = {"HttpPort": free_port(), "DicomServerEnabled": False, "RemoteAccessAllowed": False}
    settings |= {"StorageDirectory": str(folder), "Plugins": ["/usr/share/orthanc/plugins/libOrthancDicomWeb.so"]}
    (config := folder / "orthanc.json").write_text(json.dumps(settings | {"DicomWeb": {"Enable": True}}))
    with (log := folder / "log").open("w") as file, subprocess.Popen([ORTHANC, config], stderr=file) as server:
        try:
            deadline = time.monotonic() + 120
            while "Orthanc has started" not in log.read_text():
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            yield f"http://127.0.0.1:{settings['HttpPort']}"
        finally:
            server.terminate()


@contextlib.contextmanager
def label_server(log, *options):
    port = free_port()
    command = [sys.executable, ROOT / "bundle" / "launch.py", "label", "--port", str(port), *options]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True) as server:
        try:
            deadline = time.monotonic() + 1200
            while "Uvicorn running" not in log.read_text():
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.5)

            def infer(path, model="calfuse_classification", output="json", **params):
                url = f"{infer.url}/infer/{model}?output={output}"
                files = {"file": (path.name, path.read_bytes())}
                return requests.post(url, {"params": json.dumps(params)}, files=files, timeout=300)

            infer.url = f"http://127.0.0.1:{port}"
            yield infer
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGINT)


def fine_tune(url):
    requests.post(f"{url}/train/calfuse_segmentation", json={"max_epochs": 1}, timeout=60).raise_for_status()
    deadline = time.monotonic() + 600
    while (task := requests.get(f"{url}/train/", timeout=60).json())["status"] in ("SUBMITTED", "RUNNING"):
        assert time.monotonic() < deadline
        time.sleep(1)
    assert task["status"] == "DONE", "\n".join(task["details"][-30:])


def turned_stack(lesion, number):
    """Or the audit would take these drawn heads for copies of one patient's."""
    return [rotate(one, 7 * number, (1, 2), reshape=False, order=0) for one in lesion_stack(lesion, number)]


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
    with label_server(tmp_path / "log", *flags(checkpoint=trained, allow_origin="http://localhost:3000/")) as infer:
        answers = [infer(files[0]).json(), infer(files[1]).json(), *infer(files[2]).json()["slices"]]
        answers.append(infer(tmp_path / "white.png").json())
        refused = infer(files[2], slice=9)
        pages = [infer.url, "http://localhost:3000", "http://localhost:4000"]
        replies = [requests.get(f"{infer.url}/info/", headers={"Origin": page}, timeout=60) for page in pages]
    assert [reply.headers.get("access-control-allow-origin") for reply in replies] == [*pages[:2], None]
    for answer, (_, row) in zip(answers, expected.iterrows(), strict=True):
        assert_matches(answer, row)
        assert (answer["defer"], answer["unfamiliar"]) == (row["defer"], row["unfamiliar"])
    assert refused.status_code == 400 and "no slice 9" in refused.text


def test_our_app_outlines_serves_the_least_certain_scan_and_fine_tunes(tmp_path, outliner):
    (final := tmp_path / "studies" / "labels" / "final").mkdir(parents=True)
    for k, lesion in enumerate([range(4, 8), range(2, 6), (), range(3, 8), (), range(5, 7)]):
        values, masks = turned_stack(lesion, k)
        write_nifti(tmp_path / "studies" / f"{k}.nii.gz", values)
        if 0 < k < 4:
            write_nifti(final / f"{k}.nii.gz", masks)
        elif k == 0:
            submitted = write_nifti(tmp_path / "submitted.nii.gz", 7 * masks)
    scan = tmp_path / "studies" / "0.nii.gz"
    calfuse("predict", checkpoint=outliner, dataset_dir=scan, output_dir=tmp_path / "out")
    expected = pd.read_csv(tmp_path / "out" / "scans.csv").iloc[0]
    unlabelled = Classifier.load(outliner).predict_scans([scan.with_name(f"{k}.nii.gz") for k in (4, 5)])
    options = flags(checkpoint=outliner, studies=scan.parent, runs=tmp_path / "runs")
    with label_server(tmp_path / "log", *options) as infer:
        # The Slicer and OHIF plug-ins list the models of this type, and name segments by `labels`.
        info = requests.get(f"{infer.url}/info/", timeout=60).json()
        assert [name for name, model in info["models"].items() if model["type"] == "segmentation"] == [
            "calfuse_segmentation"
        ]
        assert info["labels"] == ["glioma", "doubtful_glioma"]
        assert info["models"]["calfuse_segmentation"]["labels"] == {"glioma": 1, "doubtful_glioma": 2}

        (tmp_path / "a.nrrd").write_bytes(
            infer(scan, "calfuse_segmentation", "image", result_extension=".nrrd").content
        )
        ours, theirs = (
            SimpleITK.ReadImage(path) for path in (tmp_path / "a.nrrd", tmp_path / "out" / expected["mask"])
        )
        value = 2 if expected["defer"] or expected["unfamiliar"] else 1
        np.testing.assert_array_equal(
            SimpleITK.GetArrayFromImage(ours), value * (SimpleITK.GetArrayFromImage(theirs) > 0)
        )
        assert ours.GetDirection() == theirs.GetDirection() and SimpleITK.GetArrayFromImage(ours).any()
        assert infer(scan, "calfuse_segmentation").json()["p_glioma"] == pytest.approx(expected["p_glioma"], abs=1e-4)

        # Slicer numbers the segments that remain, and names them in `label_info`.
        params = {"params": json.dumps({"label_info": [{"name": "glioma", "idx": 7}]})}
        upload = {"label": (submitted.name, submitted.read_bytes())}
        requests.put(f"{infer.url}/datastore/label?image=0", params, files=upload, timeout=60).raise_for_status()
        served = [
            requests.post(f"{infer.url}/activelearning/uncertain", json={}, timeout=300).json()["id"] for _ in range(2)
        ]
        assert served == [str(4 + row) for row in unlabelled["confidence"].argsort()]

        fine_tune(infer.url)
        after = infer(scan, slice=0).json()["prediction"][0]["score"]
    # A picked slice is read as it is, while a whole scan is cleaned first.
    (picked := tmp_path / "picked.csv").write_text(f"path,slice\n{scan},0\n")
    first, tuned = (
        Classifier.load(at).predict(picked)["p_glioma"][0] for at in (outliner, *(tmp_path / "runs").iterdir())
    )
    assert after == pytest.approx(tuned, rel=1e-3) and after != pytest.approx(first, rel=1e-2)


def test_one_scan_gets_the_same_probabilities_in_all_six_places(tmp_path, outliner):
    values, masks = lesion_stack()
    scan = save(enhanced(values.astype("uint16") * 7, heights=range(0, 165, 15)), tmp_path / "study" / "scan.dcm")
    labels = np.where(masks.any((1, 2)), "glioma", "no_tumor")
    rows = pd.DataFrame({"path": scan, "slice": range(11), "label": labels, "split": "validation"})
    others = pd.read_csv(outliner / "split.csv")[["path", "label"]].head(60).assign(split="train")
    pd.concat([rows, others]).to_csv(table := tmp_path / "t.csv", index=False)
    calfuse(
        "train",
        checkpoint=outliner,
        dataset_dir=table,
        output_dir=(run := tmp_path / "run"),
        epochs=1,
        temperature_scaling=True,
    )
    calfuse("evaluate", checkpoint=run, dataset_dir=table, split="validation", output_dir=tmp_path / "evaluate")
    calfuse("predict", checkpoint=run, dataset_dir=scan, output_dir=tmp_path / "predict")
    python(
        ROOT / "bundle" / "launch.py", "deploy", *flags(checkpoint=run, input=scan.parent, output=tmp_path / "deploy")
    )
    with label_server(tmp_path / "log", *flags(checkpoint=run)) as infer:
        served = [answer["prediction"][0]["score"] for answer in infer(scan).json()["slices"]]

    expected = Classifier.load(run).predict(scan)["p_glioma"]
    for found in (
        served,
        *(pd.read_csv(tmp_path / name / "predictions.csv")["p_glioma"] for name in ("evaluate", "predict", "deploy")),
    ):
        np.testing.assert_allclose(found, expected, atol=1e-4)
    nll = -np.log(np.where(labels == "glioma", expected, 1 - expected)).mean()
    assert read_description(run / "model.pt").validation["nll"] == pytest.approx(nll, abs=1e-4)


@pytest.mark.skipif(not ORTHANC, reason="needs Orthanc")
def test_our_app_outlines_an_mr_series_from_a_dicomweb_server(tmp_path, outliner, monkeypatch):
    monkeypatch.setenv("MONAI_LABEL_DICOMWEB_CACHE_PATH", str(tmp_path / "cache"))
    files = write_series(tmp_path / "series", lesion_stack()[0].astype("uint16"), SeriesInstanceUID="1.2.3.9")
    with orthanc(tmp_path / "orthanc") as archive:
        for path in files:
            requests.post(f"{archive}/instances", path.read_bytes(), timeout=60).raise_for_status()
        with label_server(tmp_path / "log", *flags(checkpoint=outliner, studies=f"{archive}/dicom-web")) as infer:
            offered = requests.post(f"{infer.url}/activelearning/random", json={}, timeout=300).json()
            verdict = requests.post(f"{infer.url}/infer/calfuse_segmentation?image=1.2.3.9&output=json", timeout=300)
    assert offered["id"] == "1.2.3.9"
    expected = Classifier.load(outliner).judge(tmp_path / "series")
    assert verdict.json()["volume_ml"] == pytest.approx(expected.volume_ml, abs=0.02) != 0


@pytest.mark.skipif(not ORTHANC, reason="needs Orthanc")
def test_submitted_masks_are_archived_under_their_own_names_and_fine_tune(tmp_path, monkeypatch):
    monkeypatch.setenv("MONAI_LABEL_DICOMWEB_CACHE_PATH", str(tmp_path / "cache"))
    heads = write_heads(tmp_path / "heads", 24)
    for kind in ("images", "masks"):
        (heads / kind / "meningioma").mkdir()
        for patient in sorted((heads / kind / "glioma").iterdir())[::2]:
            patient.rename(heads / kind / "meningioma" / patient.name)
    calfuse("train", **TINY, overlay="locate.yaml", dataset_dir=heads, output_dir=tmp_path / "model")
    names = ["meningioma", "glioma", "meningioma", "glioma"]
    with orthanc(tmp_path / "orthanc") as archive:
        for k in range(len(names)):
            values, masks = turned_stack(range(3, 7), k)
            header = {"SeriesInstanceUID": f"1.2.3.{k}", "StudyInstanceUID": f"1.2.5.{k}", "PatientID": str(k)}
            for path in write_series(tmp_path / str(k), values.astype("uint16"), **header, **COMPLETE):
                requests.post(f"{archive}/instances", path.read_bytes(), timeout=60).raise_for_status()
            mask = SimpleITK.GetImageFromArray(masks)
            mask.SetSpacing([3, 3, 15])
            SimpleITK.WriteImage(mask, tmp_path / f"{k}.nii.gz")
        options = flags(checkpoint=tmp_path / "model", studies=f"{archive}/dicom-web", runs=tmp_path / "runs")
        with label_server(tmp_path / "log", *options) as infer:
            values = requests.get(f"{infer.url}/info/", timeout=60).json()["models"]["calfuse_segmentation"]["labels"]
            listed = {"params": json.dumps({"label_info": [{"name": name, "idx": values[name]} for name in values]})}
            for k, name in enumerate(names):
                SimpleITK.WriteImage(SimpleITK.ReadImage(path := tmp_path / f"{k}.nii.gz") * values[name], path)
                upload, url = {"label": (path.name, path.read_bytes())}, f"{infer.url}/datastore/label?image=1.2.3.{k}"
                reply = requests.put(url, listed, files=upload, timeout=300)
                assert reply.ok, (tmp_path / "log").read_text()[-3000:]
            fine_tune(infer.url)
        query = {"Level": "Instance", "Query": {"Modality": "SEG"}}
        found = requests.post(f"{archive}/tools/find", json=query, timeout=60).json()
        files = [requests.get(f"{archive}/instances/{one}/file", timeout=60).content for one in found]
    archived = sorted((pydicom.dcmread(io.BytesIO(file)) for file in files), key=lambda one: one.PatientID)
    assert [[segment.SegmentLabel for segment in one.SegmentSequence] for one in archived] == [[one] for one in names]
    split = pd.read_csv(*tmp_path.glob("runs/*/split.csv")).query("label != 'no_tumor'")
    assert split.groupby("patient")["label"].agg(list).tolist() == [4 * [name] for name in names]
