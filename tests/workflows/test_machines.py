"""Clusters, containers and Windows."""

import errno
import os
import subprocess
import sys
from pathlib import PureWindowsPath

import pytest
import torch

from calfuse import processes
from calfuse.inference.devices import choose_device
from calfuse.report.pictures import distinct_names
from calfuse.runs import bundle_configs
from commands import calfuse, python
from generated import lesion_stack, write_nifti

NO_USER = """
import pwd, sys
def unknown(uid):
    raise KeyError(uid)
pwd.getpwuid = unknown
from calfuse.cli import main
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture
def scan(tmp_path):
    write_nifti(tmp_path / "t1c.nii", lesion_stack()[0])
    return tmp_path / "t1c.nii"


@pytest.mark.integration
@pytest.mark.parametrize("runtime", ["onnx", "torch"])
def test_a_user_with_no_name_and_no_home_can_predict(tmp_path, scan, runtime):
    arguments = ["predict", "--dataset_dir", scan, "--output_dir", tmp_path / "out", "--runtime", runtime]
    python("-c", NO_USER, *arguments, env={"PATH": os.defpath})
    assert (tmp_path / "out" / "report.html").exists()


def test_a_file_system_with_no_locks_is_used(tmp_path, scan, outliner, monkeypatch):
    def no_locks(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", no_locks)
    calfuse("predict", checkpoint=outliner, dataset_dir=scan, output_dir=tmp_path / "out")
    assert (tmp_path / "out" / "scans.csv").exists()


def test_a_containers_quota_limits_the_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("joblib.externals.loky.backend.context._cpu_count_cgroup", lambda count: 1)
    assert processes.cores() == 1


def test_a_gpu_that_cannot_be_used_gives_way_to_the_cpu(monkeypatch, caplog):
    def fail(*arguments, **options):
        raise RuntimeError("CUDA error: no kernel image is available")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", fail)
    assert choose_device("auto").type == "cpu" and "no kernel image" in caplog.text


def test_onnx_runtime_may_be_installed_under_another_name(monkeypatch):
    monkeypatch.setattr(bundle_configs, "version", lambda name: 1 / 0 if name == "onnxruntime" else "1")
    assert bundle_configs._requirements()["onnxruntime"] == bundle_configs.onnxruntime.__version__


def test_inputs_on_two_drives_keep_their_drives_in_their_names():
    assert distinct_names([PureWindowsPath("C:/a/x"), PureWindowsPath("D:/a/x")]) == ["C:/a/x", "D:/a/x"]
    assert distinct_names([PureWindowsPath("C:/a/x"), PureWindowsPath("C:/a/y")]) == ["x", "y"]


@pytest.mark.integration
def test_an_overlay_is_utf_8_in_any_locale(tmp_path):
    (tmp_path / "own.yaml").write_text("note: Z\u00fcrich", encoding="utf-8")
    code = "import pathlib, calfuse.workflows.launch as m; print(ascii(m.read_overlay(pathlib.Path('own.yaml'), {})))"
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert r"Z\xfcrich" in python("-c", code, cwd=tmp_path, env=ascii_locale).stdout


def test_a_closed_pipe_ends_in_no_traceback(tmp_path, scan):
    read, write = os.pipe()
    os.close(read)
    command = [sys.executable, "-m", "calfuse", "list", "--dataset_dir", scan, "--output_dir", tmp_path / "out"]
    ended = subprocess.run(command, stdout=write, stderr=subprocess.PIPE, text=True)
    os.close(write)
    assert (ended.returncode, ended.stderr) == (0, "") and (tmp_path / "out" / "studies.csv").exists()
