"""`predict --resume`, and predict's own output as input."""

import os
import shutil
import signal

import pandas as pd
import pydicom
import pytest
from PIL import Image

from calfuse import CalfuseError
from calfuse.runs.checkpoint import load_model, save_model
from calfuse.workflows import studies as loop
from commands import calfuse, flags, python, refusal
from generated import lesion_stack, write_nifti, write_series

TABLES = ("scans.csv", "lesions.csv", "predictions.csv")
KILLED = """
import os, signal, sys
from calfuse.cli import main
from calfuse.workflows import studies
write, count = studies.write_pictures, []
def die(*arguments):
    names = write(*arguments)
    count.append(1)
    if len(count) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return names
studies.write_pictures = die
main(sys.argv[1:])
"""


@pytest.fixture
def studies(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for k in (2, 3):
        write_nifti(folder / f"p{k}_t1c.nii", lesion_stack(range(k, 7), k)[0])
    write_series(folder / "p4", lesion_stack()[0])
    Image.fromarray(lesion_stack()[0][5]).save(folder / "picture.png")
    return folder


def assert_same_results(one, other):
    assert [(one / name).read_text() for name in TABLES] == [(other / name).read_text() for name in TABLES]
    for name in ("masks", "dicom", "cases", "key_slices"):
        assert sorted(os.listdir(one / name)) == sorted(os.listdir(other / name))


def test_after_a_full_disk_it_skips_what_is_done_and_takes_up_what_is_new(tmp_path, outliner, studies, monkeypatch):
    settings, write, written = {"checkpoint": outliner, "dataset_dir": studies}, loop.write_findings, []

    def fill_the_disk(answer, *rest):
        written.append(answer.study.acquisitions[0].entry.path.name)
        if len(written) == 3:
            raise CalfuseError("No space left on device.")
        return write(answer, *rest)

    monkeypatch.setattr(loop, "write_findings", fill_the_disk)
    # Two threads would write in either order.
    monkeypatch.setattr("calfuse.studies.verdicts.study_loop.cores", lambda: 1)
    assert "No space" in refusal("predict", **settings, output_dir=tmp_path / "out")
    assert "--resume" in refusal("predict", **settings, output_dir=tmp_path / "out")
    assert "series was auto" in refusal("predict", **settings, output_dir=tmp_path / "out", resume=True, series="all")
    write_nifti(studies / "p1_t1c.nii", lesion_stack((), 1)[0])
    assert "2 of 5 inputs are done" in calfuse("predict", **settings, output_dir=tmp_path / "out", resume=True)
    assert written == ["picture.png", "p2_t1c.nii", "p3_t1c.nii", "p1_t1c.nii", "p3_t1c.nii", "p4"]

    write_nifti(studies / "p2_t1c.nii", lesion_stack((), 9)[0])
    calfuse("predict", **settings, output_dir=tmp_path / "out", resume=True)
    assert written[6:] == ["p2_t1c.nii"]
    calfuse("predict", **settings, output_dir=tmp_path / "unbroken")
    assert_same_results(tmp_path / "out", tmp_path / "unbroken")


@pytest.mark.integration
def test_a_killed_run_continues_and_leaves_no_picture_elsewhere(tmp_path, outliner, studies):
    settings = {"checkpoint": outliner, "dataset_dir": studies}
    (scratch := tmp_path / "scratch").mkdir()
    arguments = flags(**settings, output_dir=tmp_path / "out")
    killed = python("-c", KILLED, "predict", *arguments, check=False, env=os.environ | {"TMPDIR": str(scratch)})
    assert killed.returncode == -signal.SIGKILL and not [path for path in scratch.rglob("*") if path.is_file()]
    assert "2 of 4 inputs are done" in calfuse("predict", **settings, output_dir=tmp_path / "out", resume=True)
    calfuse("predict", **settings, output_dir=tmp_path / "unbroken")
    assert_same_results(tmp_path / "out", tmp_path / "unbroken")


def resumed(outliner, source, folder):
    calfuse("predict", checkpoint=outliner, dataset_dir=source, output_dir=folder, resume=True)
    return pd.read_csv(folder / "scans.csv", dtype={"patient": str})


def test_a_corrected_patient_id_replaces_that_studys_files_and_a_lost_mask_is_made_again(tmp_path, outliner, studies):
    lost = tmp_path / "out" / resumed(outliner, studies, tmp_path / "out").set_index("patient")["mask"]["p2"]
    lost.unlink()
    for path in (studies / "p4").iterdir():
        dataset = pydicom.dcmread(path)
        dataset.PatientID = "008"
        dataset.save_as(path)
    scans = resumed(outliner, studies, tmp_path / "out")
    assert [pydicom.dcmread(path).PatientID for path in tmp_path.glob("out/dicom/*")] == 3 * ["008"]
    assert lost.exists() and sorted(scans["mask"]) == sorted(f"masks/{name}" for name in os.listdir(lost.parent))


def test_fewer_inputs_or_another_folder_keep_the_earlier_rows(tmp_path, outliner, studies):
    first = resumed(outliner, studies, tmp_path / "out")
    assert sorted(resumed(outliner, studies / "p4", tmp_path / "out")["path"]) == sorted(first["path"])
    (other := tmp_path / "other").mkdir()
    write_nifti(other / "p2_t1c.nii", lesion_stack((), 1)[0])
    scans = resumed(outliner, other, tmp_path / "out")
    assert sorted(scans["path"]) == sorted([*first["path"], str(other / "p2_t1c.nii")]) and scans["mask"].is_unique


def test_other_weights_under_the_same_description_are_refused(tmp_path, outliner, studies):
    resumed(outliner, studies / "picture.png", tmp_path / "out")
    model = load_model(outliner)
    model.network.map.bias.data += 1
    save_model(model, tmp_path / "other.pt")
    settings = {"dataset_dir": studies, "output_dir": tmp_path / "out", "resume": True}
    assert "weights was" in refusal("predict", checkpoint=tmp_path / "other.pt", **settings)


def test_a_second_run_does_not_read_the_firsts_output(outliner, studies, monkeypatch):
    monkeypatch.chdir(studies)
    for name in ("first", "second"):
        calfuse("predict", checkpoint=outliner, dataset_dir=".", output_dir=f"runs/{name}")
        (studies / "runs" / name / ".calfuse").unlink()  # As in an earlier release's folder.
    assert_same_results(studies / "runs" / "first", studies / "runs" / "second")


def test_a_users_own_folder_of_the_same_name_is_not_written_into(tmp_path, outliner, studies):
    shutil.move(studies / "p4", studies / "dicom")
    assert "already holds dicom" in refusal("predict", checkpoint=outliner, dataset_dir=studies, output_dir=studies)
