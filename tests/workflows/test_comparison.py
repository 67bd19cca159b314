import json
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.metrics import log_loss

from calfuse.runs.checkpoint import read_description
from commands import TINY, calfuse, refusal

RECIPE = {name: value for name, value in TINY.items() if name != "architecture"} | {"architectures": "test_resnet"}


@pytest.mark.integration
def test_a_comparison_continues_from_what_is_there(tmp_path, phantoms, other_phantoms):
    settings = RECIPE | {"dataset_dir": phantoms, "test_dir": other_phantoms, "output_dir": tmp_path, "seeds": "1,2"}
    calfuse("compare", **settings)
    summary = pd.read_csv(tmp_path / "summary.csv")
    tables = [pd.read_csv(tmp_path / f"test_resnet-seed{seed}" / "evaluation" / "predictions.csv") for seed in (1, 2)]
    losses = [-np.mean([np.log(row[f"p_{row['label']}"]) for _, row in table.iterrows()]) for table in tables]
    assert summary["architecture"].tolist() == ["test_resnet", "test_resnet ensemble"]
    assert [summary["nll_mean"][0], summary["nll_std"][0]] == pytest.approx([np.mean(losses), np.std(losses, ddof=1)])
    assert len(list((tmp_path / "cache").glob("*.slices"))) == 2

    shutil.rmtree(tmp_path / "test_resnet-seed2" / "evaluation")
    out = calfuse("compare", **settings)
    assert "seed1 is already tested" in out and "Epoch" not in out
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "summary.csv"), summary)
    assert "epochs was 1 and is now 2" in refusal("compare", **settings | {"epochs": 2})
    assert "the data differs" in refusal("compare", **settings | {"test_dir": phantoms})


def test_a_comparison_can_test_on_held_out_patients(tmp_path, phantoms):
    settings = RECIPE | {"dataset_dir": phantoms, "output_dir": tmp_path, "seeds": 1}
    assert "Nothing to test on" in refusal("compare", **settings)
    calfuse("compare", **settings, test_fraction=0.2, patience=1)
    assert "At most 1 epochs" in (tmp_path / "report.html").read_text(encoding="utf-8")
    table = pd.read_csv(tmp_path / "test_resnet-seed1" / "evaluation" / "predictions.csv")
    assert table["link"].tolist() == ["none"] * 8


def test_overlays_are_columns_on_each_test_set_before_and_after_scaling(tmp_path, phantoms, other_phantoms):
    (tmp_path / "small.yaml").write_text("network_def: {_target_: own_parts.Small, classes: 4, width: 6}")
    seen = pd.read_csv(phantoms).assign(path=lambda rows: [phantoms.parent / path for path in rows["path"]])
    new = pd.read_csv(other_phantoms).assign(path=lambda rows: [other_phantoms.parent / path for path in rows["path"]])
    pd.concat([seen.head(4), new]).to_csv(tmp_path / "mixed.csv", index=False)
    new.to_csv(tmp_path / "new.csv", index=False)
    settings = RECIPE | {"dataset_dir": phantoms, "output_dir": (out := tmp_path / "out"), "seeds": 1}
    settings |= {"test_dir": f"{tmp_path}/mixed.csv,{tmp_path}/new.csv", "overlays": f"mine={tmp_path}/small.yaml"}
    calfuse("compare", **settings, show_images=False)

    assert pd.read_csv(out / "summary.csv")[["architecture", "n"]].values.tolist() == [
        ["test_resnet", 20],
        ["mine", 20],
    ]
    assert pd.read_csv(out / "on-new.csv" / "summary.csv")["n"].tolist() == [16, 16]
    assert pd.read_csv(out / "networks.csv")["parameters"][1] == 330 + 12 + 168 + 28
    assert not list(out.glob("*/last.pt"))
    table = pd.read_csv(out / "mine-seed1" / "evaluation" / "predictions.csv")
    temperature = read_description(out / "mine-seed1" / "model.pt").fitted_temperature
    p = table.filter(regex="^p_").to_numpy()
    expected = [log_loss(table["label"], softmax(np.log(p) / one, 1)) for one in (1, temperature)]
    assert pd.read_csv(out / "temperature.csv")["nll"][2:].tolist() == pytest.approx(expected)
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "These 16 slices have no link" in page and "Results on new.csv" in page
    (tmp_path / "small.yaml").write_text("network_def: {_target_: own_parts.Small, classes: 4, width: 7}")
    assert "width was 6 and is now 7" in refusal("compare", **settings)


def test_one_network_is_not_trained_under_several_names(tmp_path, phantoms):
    (tmp_path / "o.yaml").write_text("network_def: {_target_: own_parts.Small, classes: 4, width: 6}")
    settings = RECIPE | {"dataset_dir": phantoms, "test_fraction": 0.2, "overlay": tmp_path / "o.yaml"}
    assert "--overlays" in refusal(
        "compare", **settings | {"architectures": "fusion,swin_t"}, output_dir=tmp_path / "out"
    )


@pytest.mark.parametrize("prefix", ["logit", "p"])
def test_report_scales_any_models_table_by_a_temperature_from_another(tmp_path, prefix):
    random = np.random.default_rng(0)
    for name in ("validation", "test"):
        logits = 2 * random.normal(size=(1500, 3))
        labels = np.array(list("abc"))[(logits + random.gumbel(size=logits.shape)).argmax(1)]
        scores = 2.5 * logits if prefix == "logit" else softmax(2.5 * logits, 1)
        table = pd.DataFrame(scores, columns=[f"{prefix}_{name}" for name in "abc"]).assign(label=labels)
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    settings = {"predictions": tmp_path / "test.csv", "output_dir": tmp_path / "out"}
    assert "other slices" in refusal("report", **settings, validation=tmp_path / "test.csv")
    calfuse("report", **settings, validation=tmp_path / "validation.csv")
    metrics = json.loads((tmp_path / "out" / "metrics.json").read_bytes())
    assert metrics["temperature"] == pytest.approx(2.5, rel=0.1)
    assert metrics["nll"] == pytest.approx(log_loss(labels, softmax(2.5 * logits / metrics["temperature"], 1)))
