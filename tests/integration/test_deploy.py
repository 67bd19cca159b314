import json
import os
import runpy
import shutil
import subprocess
import tomllib

import numpy as np
import pandas as pd
import pydicom
import pytest

from calfuse import Classifier
from commands import ROOT, calfuse, flags, python
from generated import asymmetric, dicom, enhanced, lesion_stack, save, write_series, write_studies

pytestmark = pytest.mark.integration


def deploy(trained, folder, **options):
    arguments = flags(checkpoint=trained, input=folder / "study", output=folder / "out")
    return python(ROOT / "bundle" / "launch.py", "deploy", *arguments, **options)


def test_each_mr_series_gets_a_report_that_matches_predict(tmp_path, trained):
    study, deep = tmp_path / "study", [asymmetric(k).astype(np.uint16) * 9 for k in range(3)]
    series = [write_series(study / "three", deep), write_series(study / "one", [deep[0][::-1]])]
    series.append([save(enhanced(deep[:2], heights=[5, 0]), study / "frames.dcm")])
    save(dicom(deep[0], Modality="CT"), study / "ct.dcm")
    deploy(trained, tmp_path)
    assert len(list((tmp_path / "out").glob("*.json"))) == 3
    for files in series:
        expected = Classifier.load(trained).predict(files)
        uid = pydicom.dcmread(files[0]).SeriesInstanceUID
        answers = pd.DataFrame(json.loads((tmp_path / "out" / f"{uid}.json").read_text())["slices"])
        np.testing.assert_allclose(answers.filter(regex="^p_"), expected.filter(like="p_"), atol=1e-4)
        content = pydicom.dcmread(tmp_path / "out" / f"{uid}.dcm")["ContentSequence"].value
        elements = [element for item in content for element in item.iterall()]
        values = [float(element.value) for element in elements if element.keyword == "NumericValue"]
        np.testing.assert_allclose(values, expected.filter(like="p_").to_numpy().ravel(), atol=1e-4)
        referenced = [element.value for element in elements if element.keyword == "ReferencedSOPInstanceUID"]
        assert set(referenced) == {pydicom.dcmread(path).SOPInstanceUID for path in expected["path"]}


def test_a_study_gets_its_seg_its_report_and_its_key_image(tmp_path, outliner):
    shutil.move(write_studies(tmp_path / "all") / "export", tmp_path / "study")
    shutil.copy(tmp_path / "all" / "cut.nii.gz", tmp_path / "study")
    assert "cut.nii.gz is not DICOM" in deploy(outliner, tmp_path).stdout
    written = {file.stem.rpartition("-")[2]: pydicom.dcmread(file) for file in tmp_path.glob("out/dicom/*")}
    assert {name: one.Modality for name, one in written.items()} == {
        "seg": "SEG",
        "sr": "SR",
        "verdict": "SR",
        "key": "OT",
    }
    assert (written["key"].pixel_array == (255, 176, 0)).all(2).any()
    ours, expected = (
        pd.read_csv(tmp_path / "out" / "scans.csv"),
        Classifier.load(outliner).predict_scans(tmp_path / "study"),
    )
    assert ours["p_glioma"].tolist() == pytest.approx(expected["p_glioma"].dropna().tolist(), abs=1e-4)


def test_a_study_with_no_mr_series_gets_a_message(tmp_path, trained):
    save(dicom(asymmetric(), Modality="CT"), tmp_path / "study" / "ct.dcm")
    done = deploy(trained, tmp_path, check=False)
    assert done.returncode and "no MR series. It holds: CT" in done.stderr and "Traceback" not in done.stderr


PACKAGE = """
import sys
from pathlib import Path
from holoscan_cli.packager.config_reader import ApplicationConfiguration
from holoscan_cli.packager.models import Models
config = ApplicationConfiguration()
config.read(Path(sys.argv[1]))
print(config.title(), *Models().build(Path(sys.argv[2])))
"""


def test_the_packager_accepts_the_config_and_the_app_runs_from_its_layout(tmp_path, trained):
    app, launch = ROOT / "bundle" / "deploy", runpy.run_path(ROOT / "bundle" / "launch.py")
    inside = launch["environment"]("deploy") / "bin" / "python"
    title, name = python("-c", PACKAGE, app / "app.yaml", trained / "model.pt", executable=inside).stdout.split()
    (tmp_path / "models" / name).mkdir(parents=True)
    shutil.copy(trained / "model.pt", tmp_path / "models" / name)
    write_series(tmp_path / "in", [asymmetric(k) for k in range(3)])
    places = {"MODEL": "models", "INPUT": "in", "OUTPUT": "out"}
    variables = {f"HOLOSCAN_{kind}_PATH": str(tmp_path / place) for kind, place in places.items()}
    variables["LD_LIBRARY_PATH"] = str(launch["PACKAGES"] / "nvidia" / "cu13" / "lib")
    python(app / "app.py", executable=inside, env=os.environ | variables)
    assert title == "calfuse" and len(pd.read_csv(tmp_path / "out" / "predictions.csv")) == 3


def test_the_images_requirements_resolve_together_with_calfuses():
    """What is installed already counts as resolved only if it fits, so pip need not download it again."""
    ours = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    lines = (ROOT / "bundle" / "deploy" / "requirements.txt").read_text().splitlines()
    theirs = [line for line in lines if not line.startswith(("#", "calfuse"))]
    inside = runpy.run_path(ROOT / "bundle" / "launch.py")["environment"]("deploy") / "bin" / "python"
    python("-m", "pip", "install", "--dry-run", *ours, *theirs, executable=inside)
    refused = python("-m", "pip", "install", "--dry-run", *theirs, "packaging>=26", executable=inside, check=False)
    assert "ResolutionImpossible" in refused.stderr


READ_WITH_DCMJS = """
const {data} = require("dcmjs"), bytes = require("fs").readFileSync(process.argv[1]);
const file = data.DicomMessage.readFile(new Uint8Array(bytes).buffer);
console.log(JSON.stringify(data.DicomMetaDictionary.naturalizeDataset(file.dict)));
"""


def read_with_dcmjs(path, folder):
    def with_lists(item):
        """dcmjs prints a sequence of one item as that item."""
        return {
            key: [value] if key.endswith("Sequence") and type(value) is dict else value for key, value in item.items()
        }

    return json.loads(python("-e", READ_WITH_DCMJS, path, executable="node", cwd=folder).stdout, object_hook=with_lists)


@pytest.mark.skipif(not shutil.which("npm"), reason="needs npm")
def test_dcmjs_finds_in_the_report_what_ohifs_loader_needs(tmp_path, outliner):
    write_series(tmp_path / "in", lesion_stack()[0])
    calfuse("predict", checkpoint=outliner, dataset_dir=tmp_path / "in", output_dir=tmp_path / "out")
    subprocess.run(["npm", "install", "--ignore-scripts", "--no-audit", "--prefix", tmp_path, "dcmjs"], check=True)
    seg, report = (read_with_dcmjs(*tmp_path.glob(f"out/dicom/*-{kind}.dcm"), tmp_path) for kind in ("seg", "sr"))
    parts = {item["ConceptNameCodeSequence"][0]["CodeMeaning"]: item for item in report["ContentSequence"]}
    assert len(parts["Image Library"]["ContentSequence"][0]["ContentSequence"]) == 11
    items = [item for group in parts["Imaging Measurements"]["ContentSequence"] for item in group["ContentSequence"]]
    assert {item["ContentSequence"][0]["ValueType"] for item in items if item["ValueType"] == "NUM"} == {"SCOORD"}
    assert seg["SOPInstanceUID"] in json.dumps(items) and len(seg["SegmentSequence"]) == 1
