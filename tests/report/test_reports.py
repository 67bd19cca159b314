import json
import re

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.metrics import log_loss, roc_auc_score

from calfuse.cli import main
from calfuse.evaluation.predictions import Predictions
from calfuse.metrics import negative_log_likelihood
from commands import calfuse, flags, refusal


def table(confidence=0.8, right=80, names=("a", "b")):
    """100 slices of 20 patients, all labelled with the first class."""
    first = np.where(np.arange(100) < right, confidence, 1 - confidence)
    columns = {"path": [f"{k}.png" for k in range(100)], "label": names[0], "patient": np.arange(100) % 20}
    return pd.DataFrame(columns | {f"p_{names[0]}": first, f"p_{names[1]}": 1 - first})


def reported(folder, frame):
    frame.to_csv(folder / "t.csv", index=False)
    calfuse("report", predictions=folder / "t.csv", output_dir=folder)
    return json.loads((folder / "metrics.json").read_text()), (folder / "report.html").read_text()


@pytest.mark.figures
def test_any_models_table_gets_metrics_figures_and_a_self_contained_page(tmp_path):
    metrics, page = reported(tmp_path, table())
    assert [metrics[name] for name in ("n", "groups", "accuracy", "ece", "brier")] == pytest.approx(
        [100, 20, 0.8, 0, 0.32]
    )
    assert "cannot tell the two apart" in page and "not checked against the training images" in page
    assert set(re.findall(r'src="(.{5})', page)) == {"data:"}
    linked = {tmp_path / link for link in re.findall(r'href="(?!#|data:)(.*?)"', page)}
    assert linked == {*tmp_path.glob("figures/*"), *tmp_path.glob("tables/*")}
    assert len(list((tmp_path / "figures").iterdir())) == 6


@pytest.mark.parametrize("confidence, right, verdict", [(0.99, 60, "overconfident"), (0.6, 99, "underconfident")])
def test_miscalibration_is_named(tmp_path, confidence, right, verdict):
    assert f"measurably {verdict}" in reported(tmp_path, table(confidence, right))[1]


@pytest.mark.figures
def test_names_stay_text(tmp_path):
    _, page = reported(tmp_path, table(names=("<script>", r"$\oops$")).assign(path="<img onerror=x>"))
    assert "<script>" not in page and "&lt;script&gt;" in page and "&lt;img onerror" in page


def test_a_spreadsheets_numbers_and_spellings_are_understood(tmp_path):
    (tmp_path / "t.csv").write_text("Label;P No Tumor;p_glioma\nhealthy;0,75;0,25\nGlioma;10%;90%\n")
    predictions = Predictions.read(tmp_path / "t.csv")
    np.testing.assert_allclose(predictions.probabilities, [[0.25, 0.75], [0.9, 0.1]])
    assert predictions.labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    "text, message",
    [
        ("label,p_a,p_b\na,0.5,0.5\na,2,-1", "line 3: the p_ columns"),
        ("label,p_a,p_b\na,,1", "line 2: the p_ columns"),
        ("label,p_a,p_b\nc,0,1", "Unknown class 'c'"),
        ("label,score\na,1", "one probability column for each class"),
    ],
)
def test_a_bad_table_gets_a_message(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    assert message in refusal("report", predictions=tmp_path / "t.csv", output_dir=tmp_path)


def test_several_tables_are_paired_by_image_and_grouped_by_seed(tmp_path):
    tables = {"good-seed1": table(0.9, 90), "good-seed2": table(0.9, 80), "poor": table(0.9, 45)[::-1]}
    for name, frame in tables.items():
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
    paths = [str(tmp_path / f"{name}.csv") for name in tables]
    assert main(["report", "--predictions", *paths, *flags(output_dir=tmp_path)]) == 0
    assert pd.read_csv(tmp_path / "summary.csv")["accuracy_mean"].tolist() == pytest.approx([0.85, 0.45])
    accuracy = pd.read_csv(tmp_path / "differences.csv").iloc[0]
    assert accuracy["difference"] == pytest.approx(0.4) and 0.3 < accuracy["low"] < 0.4 < accuracy["high"] < 0.5
    assert "Its lead over poor is beyond" in (tmp_path / "report.html").read_text()

    table()[1:].to_csv(paths[2], index=False)
    assert "cannot be paired" in refusal("report", predictions=",".join(paths), output_dir=tmp_path / "again")


def mixed(count=120, classes=("glioma", "no_tumor", "pituitary")):
    random = np.random.default_rng(0)
    labels = np.arange(count) % len(classes)
    probabilities = softmax(random.normal(size=(count, len(classes))) + 3 * np.eye(len(classes))[labels], 1)
    rows = {
        "label": np.array(classes)[labels],
        "patient": np.arange(count) // 2,
        "site": np.where(np.arange(count) < 40, "A & 1%", "B"),
    }
    return pd.DataFrame(rows | {f"p_{name}": column for name, column in zip(classes, probabilities.T, strict=True)})


@pytest.mark.integration
@pytest.mark.figures
def test_a_column_splits_the_report_and_its_tables_and_figures_are_fit_for_a_paper(tmp_path):
    (frame := mixed()).to_csv(tmp_path / "t.csv", index=False)
    assert "the table's own are: site" in refusal(
        "report", predictions=tmp_path / "t.csv", by="sex", output_dir=tmp_path
    )
    calfuse("report", predictions=tmp_path / "t.csv", by="site", output_dir=tmp_path)
    site = json.loads((tmp_path / "metrics.json").read_text())["by"]["values"]["B"]
    expected = roc_auc_score(frame["label"][40:] != "no_tumor", -frame["p_no_tumor"][40:])
    assert site["n"] == 80 and site["one_against_rest"]["any tumor"]["auroc"]["value"] == pytest.approx(expected)
    assert pd.read_csv(tmp_path / "tables" / "by.csv")["Slices"].tolist() == [40, 80]
    assert r"A \& 1\% & 40 & 20 &" in (tmp_path / "tables" / "by.tex").read_text().replace(r"\raggedright ", "")
    figure = (tmp_path / "figures" / "curves_by_2.pdf").read_bytes()
    assert b"/FontFile2" in figure and b"/Type3" not in figure
    assert "resampling 60 groups" in (tmp_path / "report.html").read_text()


def test_a_model_with_one_answer_does_not_win_unremarked(tmp_path):
    frame = table(0.99, 60).assign(label=["a"] * 90 + ["b"] * 10)
    for name, one in (("real", frame), ("constant", frame.assign(p_a=0.9, p_b=0.1))):
        one.to_csv(tmp_path / f"{name}.csv", index=False)
    out = calfuse("report", predictions=f"{tmp_path}/real.csv,{tmp_path}/constant.csv", output_dir=tmp_path)
    assert "constant has the lowest NLL" in out and "would score 90.0%" in out
    assert "constant gives the same answer for every slice" in out and "real is not shown to be more accurate" in out


def test_rounded_probabilities_are_taken_with_many_classes_and_do_not_inflate_nll(tmp_path):
    frame = mixed(400, [f"c{k}" for k in range(20)])
    frame.loc[:9, "label"] = frame.filter(like="p_").idxmin(axis=1).str[2:][:10]
    exact = log_loss(frame["label"], frame[sorted(frame.filter(like="p_"))])
    frame.round(2).to_csv(tmp_path / "t.csv", index=False)
    read = Predictions.read(tmp_path / "t.csv")
    assert (frame.round(2).filter(like="p_").sum(axis=1) - 1).abs().max() > 0.025
    assert negative_log_likelihood(read.probabilities, read.labels) == pytest.approx(exact, abs=0.03)
    assert "rounded to 0.01" in read.remark
