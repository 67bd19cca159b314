import nibabel
import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

from calfuse.runs.checkpoint import load_model, save_model
from commands import calfuse
from generated import lesion_stack, write_series, write_visits
from heads import whole_head


def with_margin(outliner, path, margin):
    model = load_model(outliner)
    about = model.describe()
    save_model(model.with_description(rule=about.rule | {"change_margin": margin}), path)
    return path


def changes(checkpoint, source, folder, **settings):
    calfuse("predict", checkpoint=checkpoint, dataset_dir=source, output_dir=folder, show_images=False, **settings)
    return pd.read_csv(folder / "changes.csv", dtype={"patient": str}).fillna("")


def test_sessions_are_compared_in_order_and_flagged_scans_show_no_sure_change(tmp_path, outliner):
    visits = {"10": range(2, 9), "1": range(4, 7), "2": range(4, 7)}
    table = changes(outliner, write_visits(tmp_path / "in", visits), tmp_path / "out", change_margin=0.3)
    assert table[["earlier", "later", "margin"]].to_numpy().tolist() == [[1, 2, 0.3], [2, 10, 0.3]]
    assert table["change_percent"][0] == 0 and table["change_percent"][1] > 80 and (table["patient"] == "sub-01").all()
    # These drawn heads are cut off at both ends.
    assert pd.read_csv(tmp_path / "out" / "scans.csv")["defer"].all() and (table["change"] == "uncertain").all()
    tracks = pd.read_csv(tmp_path / "out" / "tracks.csv")
    assert tracks[["track", "date"]].to_numpy().tolist() == [[1, 1], [1, 2], [1, 10]]


def test_dicom_studies_go_by_date_and_an_unmeasured_model_has_no_margin(tmp_path, outliner):
    for uid, date, lesion in (("1.2.5", "20240301", range(2, 9)), ("1.2.6", "20240101", range(4, 7))):
        stack = lesion_stack(lesion)[0].astype(np.uint16)
        write_series(tmp_path / "in" / uid, stack, StudyInstanceUID=uid, StudyDate=date)
    (row,) = changes(outliner, tmp_path / "in", tmp_path / "out").itertuples()
    assert (row.earlier, row.later, row.days, row.margin) == ("2024-01-01", "2024-03-01", 60, "")
    assert row.later_ml > row.earlier_ml and "never measured" in row.reason


def test_labels_that_differ_in_more_than_a_number_give_no_order_until_bids_dates_them(tmp_path, outliner):
    source = write_visits(tmp_path / "in", {"6mo": (), "1yr": range(4, 7)})
    printed = calfuse("predict", checkpoint=outliner, dataset_dir=source, output_dir=tmp_path / "out")
    assert not (tmp_path / "out" / "changes.csv").exists()
    assert all(
        "nothing gives their order" in text for text in (printed, (tmp_path / "out" / "report.html").read_text())
    )
    for session, day in (("6mo", "2023-07-01"), ("1yr", "2024-01-01")):
        rows = f"filename\tacq_time\nanat/sub-01_ses-{session}_ce-gad_T1w.nii.gz\t{day}T10:00:00\n"
        (source / "sub-01" / f"ses-{session}" / f"sub-01_ses-{session}_scans.tsv").write_text(rows)
    (row,) = changes(with_margin(outliner, tmp_path / "m.pt", 0.3), source, tmp_path / "dated").itertuples()
    assert (row.days, row.margin, row.earlier_ml) == (184, 0.3, 0) and row.later_ml > 0


@pytest.mark.parametrize("same", [True, False])
def test_a_guessed_patients_visits_are_compared_only_if_the_heads_match(tmp_path, outliner, same):
    (folder := tmp_path / "in" / "smith").mkdir(parents=True)
    first, second = whole_head()[0], whole_head(turn=(6, 0, -5), shift=(8, 0, 4))[0]
    if not same:  # The same outline, around other folds.
        warp = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(3, *second.shape)), (0, 4, 4, 4))
        places = np.indices(second.shape) + 2 * warp / warp.std()
        second = nibabel.Nifti1Image(ndimage.map_coordinates(second.get_fdata(), places, order=1), second.affine)
    for name, image in (("visit1", first), ("visit2", second)):
        nibabel.save(image.slicer[:, :, ::2], folder / f"{name}_t1c.nii")
    printed = calfuse(
        "predict", checkpoint=outliner, dataset_dir=folder.parent, output_dir=tmp_path / "out", show_images=False
    )
    assert (tmp_path / "out" / "changes.csv").exists() == same == ("heads do not match" not in printed)
