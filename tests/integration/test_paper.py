import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.metrics import log_loss

from calfuse.runs.checkpoint import read_description
from commands import ROOT, TINY, flags

pytestmark = pytest.mark.integration


def make_paper(**settings):
    command = ["make", "-o", "install", "paper", f"BIN={Path(sys.executable).parent}"]
    done = subprocess.run([*command, f"ARGS={' '.join(flags(**settings))}"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def row(text, name):
    (line,) = (line for line in text.splitlines() if line.startswith(f"| {name} |"))
    return [cell.strip() for cell in line.split("|")[2:-1]]


def test_a_recipe_is_trained_and_scored_beside_the_published_figures(tmp_path, phantoms, other_phantoms):
    printed = make_paper(
        **TINY, dataset_dir=phantoms, test_dir=other_phantoms, output_dir=tmp_path, recipe="calibrated"
    )
    table = pd.read_csv(tmp_path / "calibrated-seed43" / "test" / "predictions.csv")
    ours, published = row(printed, "Accuracy")
    assert ours.startswith(f"{(table['label'] == table['prediction']).mean():.1%}") and published == "99.20%"
    tumors = pd.read_csv(tmp_path / "calibrated-seed43" / "split.csv").query(
        "split == 'validation' and label != 'no_tumor'"
    )
    assert row(printed, "Validation tumors called tumor-free at 112 px")[0].endswith(f" of {len(tumors)}")


def test_make_paper_continues_and_sets_its_tables_beside_the_published_ones(tmp_path, phantoms, other_phantoms):
    others = pd.read_csv(other_phantoms).assign(site="north", sequence="T1C")
    others["path"] = [other_phantoms.parent / path for path in others["path"]]
    free = others.query("label == 'no_tumor'")
    for name, table in {
        "lgg/slices.csv": others,
        "teaching/slices.csv": others,
        "tumor_free/volumes.csv": free,
    }.items():
        (tmp_path / name).parent.mkdir()
        table.to_csv(tmp_path / name, index=False)
    out = tmp_path / "out"
    settings = {name: value for name, value in TINY.items() if name != "architecture"}
    settings |= {"dataset_dir": phantoms, "test_dir": other_phantoms, "output_dir": out, "show_images": False}
    make_paper(**settings, architectures="test_resnet", seeds=43)
    first = (out / "test_resnet-seed43" / "model.pt").stat().st_mtime_ns
    printed = make_paper(
        **settings, architectures="test_resnet,test_resnet+test_resnet", seeds="43,356", outside=tmp_path
    )
    assert (out / "test_resnet-seed43" / "model.pt").stat().st_mtime_ns == first

    text = (out / "tables.md").read_text(encoding="utf-8")
    assert text in printed and str(tmp_path) not in (out / "results" / "test" / "test_resnet-seed43.csv").read_text()
    accuracies, scaled_losses = [], []
    for run in out.glob("test_resnet-seed*"):
        table, about = pd.read_csv(run / "evaluation" / "predictions.csv"), read_description(run / "model.pt")
        assert about.recipe["split_by"] == "image"
        accuracies.append((table["label"] == table["prediction"]).mean())
        logits = table.filter(regex="^p_").apply("log") / about.fitted_temperature
        scaled_losses.append(log_loss(table["label"], softmax(logits, axis=1)))
    accuracy = f"{pd.Series(accuracies).mean():.1%} ± {pd.Series(accuracies).std():.1%}"
    assert row(text, "Runs") == ["2", "2", "3"]
    assert row(text, "Accuracy")[::2] == [accuracy, "99.20%"]
    assert row(text, "TCGA-LGG, north: accuracy")[0] == accuracy
    assert float(row(text, "NLL after it")[0].split()[0]) == pytest.approx(sum(scaled_losses) / 2, abs=2e-4)
    assert len(row(text, "`test_resnet+test_resnet`")) == 3
