"""`predict --resume`, and predict's own output as input."""

import os
import shutil
import signal

import pytest
from PIL import Image

from calfuse import CalfuseError
from calfuse.workflows import prediction
from commands import calfuse, flags, python, refusal
from scans import lesion_stack, write_nifti, write_series

TABLES = ("scans.csv", "lesions.csv", "predictions.csv")
KILLED = """
import os, signal, sys
from calfuse.cli import main
from calfuse.workflows import prediction
write, count = prediction.write_pictures, []
def die(*arguments):
    write(*arguments)
    count.append(1)
    if len(count) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
prediction.write_pictures = die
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


def test_after_a_full_disk_it_skips_what_is_done_and_takes_up_what_is_new(tmp_path, locator, studies, monkeypatch):
    settings, write, written = {"checkpoint": locator, "dataset_dir": studies}, prediction.write_answer, []

    def fill_the_disk(answer, *rest):
        written.append(answer.study.entries[0].path.name)
        if len(written) == 2:
            raise CalfuseError("No space left on device.")
        return write(answer, *rest)

    monkeypatch.setattr(prediction, "write_answer", fill_the_disk)
    assert "No space" in refusal("predict", **settings, output_dir=tmp_path / "out")
    assert "--resume" in refusal("predict", **settings, output_dir=tmp_path / "out")
    assert "series was auto" in refusal("predict", **settings, output_dir=tmp_path / "out", resume=True, series="all")
    write_nifti(studies / "p1_t1c.nii", lesion_stack((), 1)[0])
    assert "2 of 5 inputs are done" in calfuse("predict", **settings, output_dir=tmp_path / "out", resume=True)
    assert written == ["p2_t1c.nii", "p3_t1c.nii", "p1_t1c.nii", "p3_t1c.nii", "p4"]

    write_nifti(studies / "p2_t1c.nii", lesion_stack((), 9)[0])
    calfuse("predict", **settings, output_dir=tmp_path / "out", resume=True)
    assert written[5:] == ["p2_t1c.nii"]
    calfuse("predict", **settings, output_dir=tmp_path / "unbroken")
    assert_same_results(tmp_path / "out", tmp_path / "unbroken")


@pytest.mark.integration
def test_a_killed_run_continues_and_leaves_no_picture_elsewhere(tmp_path, locator, studies):
    settings = {"checkpoint": locator, "dataset_dir": studies}
    (scratch := tmp_path / "scratch").mkdir()
    arguments = flags(**settings, output_dir=tmp_path / "out")
    killed = python("-c", KILLED, "predict", *arguments, check=False, env=os.environ | {"TMPDIR": str(scratch)})
    assert killed.returncode == -signal.SIGKILL and not [path for path in scratch.rglob("*") if path.is_file()]
    assert "2 of 4 inputs are done" in calfuse("predict", **settings, output_dir=tmp_path / "out", resume=True)
    calfuse("predict", **settings, output_dir=tmp_path / "unbroken")
    assert_same_results(tmp_path / "out", tmp_path / "unbroken")


def test_a_second_run_does_not_read_the_firsts_output(locator, studies, monkeypatch):
    monkeypatch.chdir(studies)
    for name in ("first", "second"):
        calfuse("predict", checkpoint=locator, dataset_dir=".", output_dir=f"runs/{name}")
        (studies / "runs" / name / ".calfuse").unlink()  # As in an earlier release's folder.
    assert_same_results(studies / "runs" / "first", studies / "runs" / "second")


def test_a_users_own_folder_of_the_same_name_is_not_written_into(tmp_path, locator, studies):
    shutil.move(studies / "p4", studies / "dicom")
    assert "already holds dicom" in refusal("predict", checkpoint=locator, dataset_dir=studies, output_dir=studies)
