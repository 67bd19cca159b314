import shutil

import numpy as np
import pandas as pd
import pytest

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
