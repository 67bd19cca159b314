from dataclasses import replace

import numpy as np
import pandas as pd

from calfuse.runs.checkpoint import load_model, save_model
from commands import calfuse
from scans import lesion_stack, write_series, write_visits


def with_margin(locator, path, margin):
    model = load_model(locator)
    about = model.describe()
    save_model(model.described_as(replace(about, rule=replace(about.rule, change_margin=margin))), path)
    return path


def changes(checkpoint, source, folder):
    calfuse("predict", checkpoint=checkpoint, dataset_dir=source, output_dir=folder, show_images=False)
    return pd.read_csv(folder / "changes.csv", dtype={"patient": str}).fillna("")


def test_sessions_are_compared_in_order_and_only_a_real_change_counts(tmp_path, locator):
    visits = {"10": range(2, 9), "1": range(4, 7), "2": range(4, 7)}
    table = changes(
        with_margin(locator, tmp_path / "m.pt", 0.3), write_visits(tmp_path / "in", visits), tmp_path / "out"
    )
    assert table[["earlier", "later", "change"]].to_numpy().tolist() == [
        [1, 2, "within_noise"],
        [2, 10, "larger"],
    ]
    assert table["change_percent"][1] > 80 and (table["patient"] == "sub-01").all()


def test_dicom_studies_go_by_date_and_an_unmeasured_model_calls_no_change(tmp_path, locator):
    for uid, date, lesion in (("1.2.5", "20240301", range(2, 9)), ("1.2.6", "20240101", range(4, 7))):
        stack = lesion_stack(lesion)[0].astype(np.uint16)
        write_series(tmp_path / "in" / uid, stack, StudyInstanceUID=uid, StudyDate=date)
    (row,) = changes(locator, tmp_path / "in", tmp_path / "out").itertuples()
    assert (row.earlier, row.later, row.days, row.change) == ("2024-01-01", "2024-03-01", 60, "")
    assert row.later_ml > row.earlier_ml and "never measured" in row.reason
