import os
import sysconfig
import venv

import pandas as pd
import pytest

from commands import ROOT, TINY, flags, python

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_evaluates_and_predicts_elsewhere(tmp_path, phantoms, other_phantoms, source):
    """The new environment borrows this one's dependencies, but not its editable calfuse."""
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "env", with_pip=True)
    inside = {"executable": tmp_path / "env" / "bin" / "python", "cwd": tmp_path}
    python("-m", "pip", "install", "--no-deps", requirement, **inside)
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = python("-c", "from calfuse.datasets import public; print(public.BUNDLE, len(public._patients()))", **inside)
    assert where.stdout.split() == [str(packages / "calfuse" / "shipped" / "bundle"), "4715"]

    command = tmp_path / "env" / "bin" / "calfuse"
    python(command, "train", *flags(**TINY, dataset_dir=phantoms, output_dir="run"), **inside)
    for name in ("evaluate", "predict"):
        python(command, name, *flags(checkpoint="run", dataset_dir=other_phantoms, output_dir=name), **inside)
        assert len(pd.read_csv(tmp_path / name / "predictions.csv")) == 16

    offline = inside | {"env": os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}}
    picture = next(other_phantoms.parent.rglob("*.png"))
    python(command, "predict", *flags(dataset_dir=picture, output_dir="shipped"), **offline)
    assert pd.read_csv(tmp_path / "shipped" / "predictions.csv").filter(regex="^p_").shape == (1, 4)
