"""Which files make a study, and which of its series is judged."""

import csv
import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
from pydicom import Dataset

from calfuse import Classifier
from calfuse.scans.catalog.series_selection import select_series
from calfuse.scans.catalog.sources import find_unlabelled
from calfuse.scans.catalog.studies import find_studies
from calfuse.scans.formats.reader import read_scan
from calfuse.scans.sequences import sequence_from_name
from generated import enhanced, lesion_stack, save, write_nifti, write_series

TUMOR, FREE = lesion_stack()[0], lesion_stack((), 1)[0]
SMALL = TUMOR[:3, ::8, ::8]
HEAD = {"PixelSpacing": [30, 30]}


def studies(folder):
    return find_studies(find_unlabelled(folder), folder)


def judged(folder):
    return [[one.name for one in select_series(study.acquisitions).judged] for study in studies(folder)]


def write_files(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_nifti(folder / f"{name}.nii.gz", SMALL)
    return folder


def test_every_name_in_the_table_gives_its_kind():
    with (Path(__file__).parent / "series_names.csv").open() as file:
        kinds = {row["name"]: row["kind"] for row in csv.DictReader(file)}
    assert len(kinds) == 97 and {name: sequence_from_name(name) for name in kinds} == kinds


@pytest.mark.parametrize(
    "plain, contrast",
    [
        ("T1prereg", "T1post"),
        *(("T1W_SE", name) for name in ("sT1W_3D_TFE GD", "AX T1 +C PREOP", "AX T1 FS C+")),
        *(
            (name, "AX T1 W CONTRAST")
            for name in ("AX T1 W/O CONTRAST", "T1 ohne KM", "T1 postop", "T1 posterior fossa")
        ),
        ("T1 pre", "T1"),
        ("T1 post", "T1 gd"),
    ],
)
@pytest.mark.parametrize(
    "agent", [{}, {"ContrastBolusAgent": "Gadovist"}], ids=["no agent", "agent for the whole study"]
)
def test_the_contrast_series_comes_first_though_it_has_fewer_slices(tmp_path, plain, contrast, agent):
    write_series(tmp_path / "1", [*SMALL, SMALL[0]], SeriesDescription=plain, **agent)
    write_series(tmp_path / "2", SMALL, SeriesDescription=contrast, **agent)
    may_have_contrast = plain == "T1 post" or (agent and plain in ("T1W_SE", "T1 postop", "T1 posterior fossa"))
    assert judged(tmp_path) == [[contrast, plain] if may_have_contrast else [contrast]]


def test_bids_names_and_side_files_decide(tmp_path):
    write_files(tmp_path / "sub-1/ses-preop/anat", "sub-1_ses-preop_T1w", "sub-1_ses-preop_ce-gad_T1w")
    write_files(tmp_path / "sub-2/anat", "sub-2_run-1_T1w", "sub-2_run-2_T1w")
    (tmp_path / "sub-2/anat/sub-2_run-2_T1w.json").write_text(json.dumps({"ContrastBolusIngredient": "GADOLINIUM"}))
    write_files(tmp_path / "derivatives/prep", "sub-2/anat/sub-2_label-GM_probseg", "sub-3/anat/sub-3_label-GM_probseg")
    (tmp_path / "sub-2/dwi").mkdir()
    nibabel.save(nibabel.Nifti1Image(np.ones((4, 4, 3, 2)), np.eye(4)), tmp_path / "sub-2/dwi/sub-2_dwi.nii.gz")
    assert sorted(judged(tmp_path)) == [[], ["sub-1_ses-preop_ce-gad_T1w"], ["sub-2_run-2_T1w"]]


def test_an_enhanced_files_functional_groups_state_its_contrast(tmp_path):
    for name, given in (("a", "NO"), ("b", "YES")):
        dataset, usage = enhanced(SMALL, [0, 5, 10]), Dataset()
        dataset.AcquisitionContrast, dataset.SeriesDescription, usage.ContrastBolusAgentAdministered = "T1", name, given
        dataset.SharedFunctionalGroupsSequence[0].ContrastBolusUsageSequence = [usage]
        save(dataset, tmp_path / name)
    assert judged(tmp_path) == [["b"]]


@pytest.mark.parametrize(
    "other, reason",
    [
        ({"heights": list(range(0, 156, 6)), "ImageType": ["DERIVED", "SUB"]}, "it is another sequence"),
        ({"heights": list(range(28))}, None),
        ({"heights": list(range(-180, 0, 6))}, None),
        ({"heights": list(range(0, 180, 6)), "BodyPartExamined": "NECK"}, "another part of the body"),
    ],
    ids=["subtraction", "skull base", "lower down", "neck"],
)
def test_the_whole_brain_outranks_a_series_with_more_slices(tmp_path, other, reason):
    write_series(tmp_path / "1", [SMALL[0]] * len(other["heights"]), SeriesDescription="T1 +C other", **HEAD, **other)
    write_series(tmp_path / "2", [SMALL[0]] * 25, list(range(0, 150, 6)), SeriesDescription="T1 +C", **HEAD)
    assert judged(tmp_path) == [["T1 +C"] if reason else ["T1 +C", "T1 +C other"]]
    assert all(reason in why for why in select_series(studies(tmp_path)[0].acquisitions).passed_over.values())


@pytest.mark.parametrize("stacks", [(FREE, TUMOR), (TUMOR, FREE), (FREE, FREE)])
def test_where_nothing_says_which_has_contrast_a_study_is_free_only_if_all_are(tmp_path, outliner, stacks):
    for number, stack in enumerate(stacks):
        write_nifti(tmp_path / f"sub-1_run-{number}_T1w.nii", stack)
    expected = "glioma" if any(stack is TUMOR for stack in stacks) else "no_tumor"
    assert Classifier.load(outliner).predict_scans(tmp_path)["prediction"].tolist() == [expected]


@pytest.mark.parametrize(
    "names, expected",
    [
        ("P01_pre_T1c P01_post_T1c P01_pre_FLAIR", [["P01_post_T1c"], ["P01_pre_T1c"]]),
        ("P01_T1_T1c P01_T2_T1c", [["P01_T1_T1c"], ["P01_T2_T1c"]]),
        ("P01_T1_pre P01_T1_post P01_AX_T2_FLAIR", [["P01_T1_post", "P01_T1_pre"]]),
        ("T1_p7 T1_p8 C_t1 E_t1", [["C_t1"], ["E_t1"], ["T1_p7"], ["T1_p8"]]),
        ("CT1 T1 T2 FLAIR", [["CT1"]]),
        ("c7_0000 c7_0001 c7_0002 c7_0003", [["c7_0000", "c7_0001", "c7_0002", "c7_0003"]]),
        ("case_0000 case_0001", [["case_0000"], ["case_0001"]]),
        ("X_t2_tse_tra_20200102030405_3 X_t1_se_KM_20200102030405_7", [["X_t1_se_KM_20200102030405_7"]]),
        ("2_t1_mprage_tra_p2 4_t2_space_dark-fluid_sag", [["2_t1_mprage_tra_p2"], ["4_t2_space_dark-fluid_sag"]]),
        ("7_t1_mprage_tra_p2 8_t1_mprage_tra_p2", [["7_t1_mprage_tra_p2"], ["8_t1_mprage_tra_p2"]]),
    ],
)
def test_names_tell_visits_apart_and_keep_sequences_together(tmp_path, names, expected):
    assert sorted(judged(write_files(tmp_path, *names.split()))) == expected


@pytest.mark.parametrize(
    "names, patients",
    [
        ("study/p7_t1 study/p8_t1", ["p7", "p8"]),
        ("north/p7_t1 north/p8_t1", ["p7", "p8"]),
        ("smith/visit1_t1 smith/visit2_t1", ["smith", "smith"]),
        ("P01_pre_T1c P01_post_T1c", ["P01", "P01"]),
    ],
)
def test_a_patients_number_in_the_name_outranks_a_folder_without_one(tmp_path, names, patients):
    assert [
        study.acquisitions[0].identity.patient.value for study in studies(write_files(tmp_path, *names.split()))
    ] == patients


@pytest.mark.parametrize("folder_of", [lambda k: str(k), lambda k: str(k // 8), lambda k: str(k % 2)])
def test_a_series_spread_over_folders_is_one_scan(tmp_path, folder_of):
    for k, file in enumerate(write_series(tmp_path, TUMOR)):
        (tmp_path / folder_of(k)).mkdir(exist_ok=True)
        shutil.move(file, tmp_path / folder_of(k))
    ((volume,),) = (study.acquisitions for study in studies(tmp_path))
    np.testing.assert_array_equal(volume.series.read().stack, TUMOR)


def test_a_second_copy_of_a_series_gets_no_second_verdict(tmp_path):
    write_series(tmp_path / "a", SMALL, SeriesDescription="T1 +C")
    shutil.copytree(tmp_path / "a", tmp_path / "a copy")
    assert len(studies(tmp_path)) == 1


def test_freesurfers_format_is_read(tmp_path):
    nibabel.save(nibabel.MGHImage(TUMOR[:, ::-1, ::-1].T, np.diag([1, 1, 5, 1])), tmp_path / "T1.mgz")
    np.testing.assert_array_equal(read_scan(tmp_path / "T1.mgz").stack, TUMOR)
