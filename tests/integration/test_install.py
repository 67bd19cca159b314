import os
import shlex
import shutil
import subprocess
import sysconfig
import venv

import pandas as pd
import pytest

from commands import COMMAND, ROOT, TINY, flags, python
from generated import write_studies

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_evaluates_and_predicts_elsewhere(tmp_path, phantoms, other_phantoms, source):
    """The new environment borrows this one's dependencies, but not its editable calfuse."""
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
        assert requirement.stat().st_size < 100e6
    venv.create(tmp_path / "env", with_pip=True)
    inside = {"executable": tmp_path / "env" / "bin" / "python", "cwd": tmp_path}
    python("-m", "pip", "install", "--no-deps", requirement, **inside)
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = python(
        "-c", "from calfuse.scans.catalog import public; print(public.BUNDLE, len(public._patients()))", **inside
    )
    assert where.stdout.split() == [str(packages / "calfuse" / "shipped" / "bundle"), "4715"]

    command = tmp_path / "env" / "bin" / "calfuse"
    python(command, "train", *flags(**TINY, dataset_dir=phantoms, output_dir="run"), **inside)
    for name in ("evaluate", "predict"):
        python(command, name, *flags(checkpoint="run", dataset_dir=other_phantoms, output_dir=name), **inside)
        assert len(pd.read_csv(tmp_path / name / "predictions.csv")) == 16

    offline = inside | {"env": os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}}
    write_studies(tmp_path / "STUDIES")
    shutil.copyfile(next(phantoms.parent.rglob("*.png")), tmp_path / "slice.jpg")
    lines = COMMAND.findall((ROOT / "README.md").read_text(encoding="utf-8"))
    python(command, *shlex.split(lines[0])[1:], "--output_dir", "first", **offline)
    assert pd.read_csv(tmp_path / "first" / "predictions.csv").filter(regex="^p_").shape == (1, 4)
    python(command, *shlex.split(next(line for line in lines if "STUDIES" in line))[1:], **offline)
    (scans,) = tmp_path.glob("runs/*/scans.csv")
    assert pd.read_csv(scans)["prediction"].count() == 2 and scans.with_name("report.html").exists()
    if source == "wheel":
        python("-m", "calfuse.example", **offline)
        drawn = pd.read_csv(*tmp_path.glob("runs/example-*/results/scans.csv"))
        assert drawn["lesions"].tolist() == [1, 1, 1, 0] and drawn["region"][0] == "frontal"


def test_the_light_install_predicts_with_no_pytorch_and_no_home_folder(tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    inside = {"executable": tmp_path / "env" / "bin" / "python", "cwd": tmp_path}
    python("-m", "pip", "install", "-r", ROOT / "requirements-predict.txt", **inside)
    python("-m", "pip", "install", "--no-deps", ROOT, **inside)
    assert sum(file.lstat().st_size for file in (tmp_path / "env").rglob("*")) < 1.2e9
    assert not list((tmp_path / "env").glob("lib/*/site-packages/torch"))

    inside["env"] = {"HOME": os.devnull, "PATH": os.defpath}  # Not even root can make a folder in it.
    source = write_studies(tmp_path / "in")
    python("-m", "calfuse", "list", "--dataset_dir", source, **inside)
    python("-m", "calfuse", "predict", "--dataset_dir", source, "--output_dir", "out", **inside)
    assert pd.read_csv(tmp_path / "out" / "scans.csv")["prediction"].count() == 2
    code = "import calfuse; print(calfuse.Classifier.load().predict_scans('in').prediction.count())"
    assert python("-c", code, **inside).stdout.split()[-1] == "2"
    command = [inside.pop("executable"), "-m", "calfuse", "train", "--dataset_dir", source]
    refused = subprocess.run(command, capture_output=True, text=True, **inside)
    assert refused.returncode and "pip install ." in refused.stderr and "Traceback" not in refused.stderr


CURVES = """
import mlflow
client = mlflow.MlflowClient()
(run,) = client.search_runs([client.get_experiment_by_name("calfuse").experiment_id])
curves = [client.get_metric_history(run.info.run_id, name) for name in ("train_loss", "val_nll")]
print([[point.step for point in curve] for curve in curves])
"""


def test_mlflow_gets_the_training_and_validation_curves(tmp_path, phantoms):
    """In an environment of its own, because MONAI imports MLflow wherever it finds it, which takes a second."""
    venv.create(tmp_path / "env", with_pip=True)
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    variables = os.environ | {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/log.db", "MLFLOW_DISABLE_TELEMETRY": "true"}
    inside = {"executable": tmp_path / "env" / "bin" / "python", "cwd": tmp_path, "env": variables}
    python("-m", "pip", "install", "--no-compile", "mlflow", **inside)
    settings = flags(**TINY | {"epochs": 2}, dataset_dir=phantoms, overlay="mlflow.yaml")
    python("-m", "calfuse", "train", *settings, **inside)
    assert python("-c", CURVES, **inside).stdout.splitlines()[-1] == "[[1, 2], [1, 2]]"
