"""`list`, and its table corrected and given back."""

import shutil

import pandas as pd
import pytest

from calfuse.scans.formats import dicom_series as stacking
from calfuse.scans.formats import volumes
from commands import calfuse, refusal
from generated import lesion_stack, write_nifti, write_studies


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    """The export's three series lie in one folder."""
    source = write_studies(tmp_path_factory.mktemp("listed") / "in")
    for path in list(source.glob("export/*/*")):
        shutil.move(path, source / "export" / f"{path.parent.name}-{path.name}")
    (source / "bids" / "derivatives").mkdir()
    for name in ("bids/derivatives/T1", "P7_20230105_t1c", "P7_20230105_t2"):
        write_nifti(source / f"{name}.nii", lesion_stack()[0])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(volumes, "_read_nibabel", lambda *_: pytest.fail("A volume was decoded"))
        patch.setattr(stacking, "read_frames", lambda *_: pytest.fail("A frame was decoded"))
        calfuse("list", dataset_dir=source, output_dir=source.with_name("out"))
    return source.with_name("out") / "studies.csv"


def read(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def given_back(table, outliner, folder):
    table.to_csv(folder / "corrected.csv", index=False)
    calfuse(
        "predict",
        checkpoint=outliner,
        dataset_dir=folder / "corrected.csv",
        output_dir=folder / "out",
        show_images=False,
    )
    return read(folder / "out" / "scans.csv").query("prediction != ''")


def test_it_says_what_is_judged_and_what_was_guessed(listed):
    table = read(listed).set_index("series")
    assert list(table)[:8] == ["path", "patient", "study", "date", "sequence", "judged", "guessed", "reason"]
    assert list(table.query("judged == 'True'").index) == ["P7_20230105_t1c", "sub-02_ce-gad_T1w", "cut", "Ax T1 +C"]
    guessed = table.loc["P7_20230105_t1c"]
    assert guessed[["patient", "date", "sequence"]].tolist() == ["P7", "2023-01-05", "contrast T1"]
    assert {"patient", "date", "sequence", "study"} == set(guessed["guessed"].split())
    assert table["guessed"][["Ax T1 +C", "sub-02_ce-gad_T1w"]].tolist() == ["", ""]
    assert "derivatives" in table["reason"]["derivatives"]


def test_given_back_unchanged_it_gives_what_its_folder_does(tmp_path, outliner, listed):
    calfuse(
        "predict",
        checkpoint=outliner,
        dataset_dir=listed.parents[1] / "in",
        output_dir=tmp_path / "plain",
        show_images=False,
    )
    given_back(read(listed), outliner, tmp_path)
    for name in ("scans.csv", "predictions.csv", "studies.csv"):
        pd.testing.assert_frame_equal(read(tmp_path / "out" / name), read(tmp_path / "plain" / name))


@pytest.mark.parametrize(
    "corrections, judged",
    [
        ({"sequence": {"sub-02_T1w": "contrast T1", "sub-02_ce-gad_T1w": "T1"}}, ["sub-02_T1w"]),
        ({"judged": {"sub-02_FLAIR": "TRUE", "sub-02_ce-gad_T1w": "FALSE"}}, ["sub-02_FLAIR"]),
        ({"judged": {"sub-02_ce-gad_T1w": "no", "sub-02_T1w": ""}}, ["sub-02_T1w"]),
        ({"study": {"sub-02_T1w": "another day"}, "judged": {"sub-02_T1w": ""}}, ["sub-02_T1w", "sub-02_ce-gad_T1w"]),
    ],
)
def test_a_correction_changes_what_is_judged(tmp_path, outliner, listed, corrections, judged):
    table = read(listed).query("patient == 'sub-02'")
    for column, cells in corrections.items():
        table[column] = table["series"].map(cells).fillna(table[column])
    scans = given_back(table.assign(patient="Jones"), outliner, tmp_path)
    assert sorted(scans["series"]) == judged and set(scans["patient"]) == {"Jones"}


@pytest.mark.parametrize("column, text", [("judged", "perhaps"), ("sequence", "contrastt")])
def test_a_cell_that_means_nothing_is_refused_with_its_line(tmp_path, outliner, listed, column, text):
    read(listed).assign(**{column: text}).to_csv(tmp_path / "t.csv", index=False)
    message = refusal("predict", checkpoint=outliner, dataset_dir=tmp_path / "t.csv", output_dir=tmp_path / "out")
    assert f"line 2: {column} is {text!r}" in message
