import numpy as np
import pandas as pd
import pytest

from calfuse import Classifier
from calfuse.runs.checkpoint import read_description
from commands import ROOT, calfuse, flags, python

COLUMNS = ["p_glioma", "p_meningioma", "p_no_tumor", "p_pituitary"]


@pytest.fixture(scope="module")
def published():
    return pd.read_csv(ROOT / "results" / "fusion" / "test" / "calibrated-seed43.csv")


def test_it_is_the_papers_network_and_runs_from_its_graph(other_phantoms, caplog):
    about = read_description(ROOT / "bundle" / "models" / "fusion" / "model.pt")
    assert (about.architecture, about.image_size) == ("fusion", 224)
    caplog.set_level("INFO")
    table = Classifier.load("fusion").predict(next(other_phantoms.parent.rglob("*.png")))
    assert table[COLUMNS].sum(axis=1).tolist() == pytest.approx([1], abs=1e-5) and "PyTorch runs" not in caplog.text


def test_it_gives_the_published_probabilities_and_links_with_no_reference(tmp_path, real_data, published):
    tumors = published[published["label"] != "no_tumor"]
    rows = tumors[tumors["patient"].str.startswith("figshare-", na=False)].groupby("link").head(2)
    rows = pd.concat([rows, published[published["label"] == "no_tumor"].head(2)])
    paths = [real_data / "bt-mri" / "Testing" / path for path in rows["path"]]
    pd.DataFrame({"path": paths, "label": rows["label"].tolist()}).to_csv(tmp_path / "rows.csv", index=False)
    calfuse(
        "evaluate",
        checkpoint="fusion",
        dataset_dir=tmp_path / "rows.csv",
        output_dir=tmp_path / "out",
        show_images=False,
    )
    table = pd.read_csv(tmp_path / "out" / "predictions.csv")
    np.testing.assert_allclose(table[COLUMNS], rows[COLUMNS], atol=1e-4)
    by_patient = rows["link"].replace({"copy": "same_patient", "similar": "none"})
    assert table["link"].tolist() == by_patient.where(rows["label"] != "no_tumor", "unknown").tolist()


def test_it_predicts_where_pytorch_is_not_installed(tmp_path, other_phantoms):
    words = [
        "predict",
        *flags(checkpoint="fusion", dataset_dir=next(other_phantoms.parent.rglob("*.png")), output_dir=tmp_path),
    ]
    python("-c", f"import sys; sys.modules['torch'] = None; from calfuse.cli import main; sys.exit(main({words!r}))")
    assert "Grad-CAM" not in (tmp_path / "report.html").read_text(encoding="utf-8")
