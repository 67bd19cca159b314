"""The commands that the docs show, run in their order on phantoms, with networks and epochs made small."""

import re
import shlex
import shutil

import pandas as pd
import pytest

from calfuse.cli import main
from calfuse.scans.phantoms import write_phantoms
from commands import COMMAND, ROOT, TINY, flags, python
from generated import lesion_stack, write_heads, write_nifti, write_studies

pytestmark = pytest.mark.integration

PAGES = ["README.md", *(f"docs/{name}.md" for name in ("training", "new_site", "serving", "trust", "inputs", "masks"))]
# What a page takes for granted that an earlier one has made.
FIRST_RUN = "calfuse train --dataset_dir DATA --output_dir runs/first --test_fraction 0.2"


def made_small(words):
    """A later flag replaces an earlier one. Without `dataset_dir`, training would download BRISC."""
    line = " ".join(words)
    if "--resume" in words:
        return [word.replace("80", "2") for word in words]
    if "--checkpoint shipped" in line:
        return [*words, "--epochs", "1"]
    if "compare" in words:
        small = {name: value for name, value in TINY.items() if name != "architecture"}
        return [*words, *flags(**small, architectures="test_resnet", seeds="1,2")]
    if not {"train", "training"} & set(words):
        return words
    small = TINY | ({"architecture": "test_resnet+test_convnext"} if "outline.yaml" in line else {})
    data = "HEADS" if re.search("(outline|locate).yaml", line) else None if "--dataset_dir" in words else "DATA"
    if words[0] == "python":  # Its parser takes no flag twice.
        return [*words, *flags(**small, **({"dataset_dir": data} if data else {}))]
    return [*words, *flags(**small), *(["--dataset_dir", data] if data else [])]


@pytest.fixture(scope="module")
def placeholders(tmp_path_factory):
    """A folder with something under each name that the docs use."""
    folder = tmp_path_factory.mktemp("placeholders")
    for name in ("DATA", "SOURCE", "TRAINING_SET", "ONE_SET"):
        write_phantoms(folder / name, range(24)).unlink()
    for name in ("OTHER_SITE", "TARGET", "TEST_SET", "BT_MRI"):
        write_phantoms(folder / name, range(100, 108)).unlink()
    for name, patients in {"table": range(24), "sample": range(24), "rest": range(100, 108)}.items():
        table = pd.read_csv(write_phantoms(folder / name, patients))
        group = ["AB"[row // 8 % 2] for row in table.index]
        table.assign(path=f"{name}/" + table["path"], site=group, scanner=group).to_csv(
            folder / f"{name}.csv", index=False
        )
    for seed, name in enumerate(["mine", "a-seed1", "a-seed2", "b-seed1", "b-seed2", "held_out"]):
        share = pd.Series([0.9, 0.2, 0.7, 0.4] * 3) - seed / 100
        answers = {"label": ["glioma", "no_tumor"] * 6, "p_glioma": share, "p_no_tumor": 1 - share}
        pd.DataFrame(answers).to_csv(folder / f"{name}.csv", index=False)
    for last, name in enumerate(["TRUTH", "nnunet", "calfuse_run"], 6):
        (folder / name).mkdir()
        write_nifti(folder / name / "case1.nii.gz", lesion_stack(range(4, last))[1])
    write_nifti(folder / "nnunet" / "sub-02_ce-gad_T1w.nii.gz", lesion_stack()[1])
    write_nifti(folder / "case1.nii.gz", lesion_stack()[0])
    (folder / "volumes.csv").write_text("path,label,mask\ncase1.nii.gz,glioma,TRUTH/case1.nii.gz\n")
    write_heads(folder / "HEADS", 24)
    write_studies(folder / "STUDIES")
    shutil.copytree(folder / "STUDIES" / "bids", folder / "FILE_OR_FOLDER")
    shutil.copyfile(next((folder / "DATA").rglob("*.png")), folder / "slice.jpg")
    shutil.copytree(ROOT / "configs", folder / "configs")
    return folder


@pytest.mark.parametrize("page", PAGES)
def test_every_command_of_a_page_runs(tmp_path, monkeypatch, placeholders, page):
    shutil.copytree(placeholders, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    lines = COMMAND.findall((ROOT / page).read_text(encoding="utf-8"))
    assert len(lines) >= 2
    if not any("--output_dir runs/first " in f"{line} " for line in lines) and "runs/first" in " ".join(lines):
        lines.insert(0, FIRST_RUN)
    for line in lines:
        words = made_small(shlex.split(line, comments=True))
        if words[0] == "calfuse":
            assert main(words[1:]) == 0, line
        else:
            inside = "dist/calfuse_classification" if "inference.json" in line else None
            python(*(tmp_path / word if word == "FILE_OR_FOLDER" else word for word in words[1:]), cwd=inside)
