import logging

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from calfuse import CalfuseError
from calfuse.datasets.slices import load_slices
from calfuse.evaluation.predictions import Predictions
from calfuse.scans.catalog.sources import find_labelled
from calfuse.scans.tables import write_table
from generated import asymmetric, dicom, save

GREY = asymmetric()


def patients(source):
    return load_slices(find_labelled(source, "all"), 8).table["patient"].tolist()


def table(folder, text):
    Image.fromarray(GREY).save(folder / "a.png")
    (folder / "t.csv").write_text(text)
    return folder / "t.csv"


@pytest.mark.parametrize("placeholder", ["", "anonymous", "ANON", "0", "0000", "***", "unknown"])
def test_a_placeholder_id_falls_back_on_the_study(tmp_path, caplog, placeholder):
    caplog.set_level(logging.INFO, "calfuse")
    for k, study in enumerate(["1.2", "1.2", "1.3"]):
        save(dicom(GREY, PatientID=placeholder, StudyInstanceUID=study), tmp_path / "glioma" / str(k))
    assert patients(tmp_path) == ["study 1.2", "study 1.2", "study 1.3"]
    assert "3 from DICOM's study" in caplog.text


@pytest.mark.parametrize(
    "path, patient",
    [
        ("glioma/patient01/1.png", "patient01"),
        ("Training Set/glioma/axial/P 7/t1/1.png", "P 7"),
        ("glioma/sub-03_slice-4.png", "sub-03"),
        ("glioma/T1/1.png", ""),
        ("glioma/1.png", ""),
    ],
)
def test_a_folder_below_the_class_is_the_patient(tmp_path, path, patient):
    (tmp_path / path).parent.mkdir(parents=True)
    Image.fromarray(GREY).save(tmp_path / path)
    assert patients(tmp_path) == [patient]


def test_the_table_outranks_the_header_and_the_header_the_folder(tmp_path):
    save(dicom(GREY, PatientID="header"), tmp_path / "set" / "glioma" / "folder" / "a")
    assert patients(tmp_path / "set") == ["header"]
    assert patients(table(tmp_path, "path,label,patient\nset/glioma/folder/a,x,table")) == ["table"]


@given(
    st.sampled_from(["patient", "Patient ID", "subject_id", "participant_id"]),
    st.lists(
        st.tuples(
            st.sampled_from(["12", "120", "012", "NA", "nan", "1.10", "1.1"]), st.sampled_from(["", ".0", ".00"])
        ),
        min_size=1,
        max_size=6,
    ),
)
def test_a_patient_is_the_same_however_a_number_was_saved(tmp_path, column, cells):
    rows = "".join(f"a.png,x,{name}{ending * name.isdigit()},0.5,0.5\n" for name, ending in cells)
    source, names = table(tmp_path, f"path,label,{column},p_x,p_y\n{rows}"), [name for name, _ in cells]
    assert patients(source) == names
    write_table(Predictions.read(source).table, tmp_path / "again.csv")
    groups = Predictions.read(tmp_path / "again.csv").groups.tolist()
    assert [[a == b for a in groups] for b in groups] == [[a == b for a in names] for b in names]


def test_merged_cells_fill_their_rows_and_their_blanks_in_a_csv_are_refused(tmp_path):
    source, book = table(tmp_path, "path,label,patient\na.png,x,A\na.png,x,\na.png,x,B\na.png,x,"), openpyxl.Workbook()
    for line in source.read_text().splitlines():
        book.active.append(line.split(","))
    for cells in ("C2:C3", "C4:C5"):
        book.active.merge_cells(cells)
    book.save(tmp_path / "t.xlsx")
    assert patients(tmp_path / "t.xlsx") == ["A", "A", "B", "B"]
    with pytest.raises(CalfuseError, match="line 3: the patient is empty, as under a merged cell"):
        patients(source)


@pytest.mark.parametrize("arms", [("treated", "control"), ("1", "2")])
def test_a_study_arm_does_not_replace_the_patient(tmp_path, arms):
    rows = "".join(f"x,0.5,0.5,P{k // 2},{arms[k // 4]}\n" for k in range(8))
    predictions = Predictions.read(table(tmp_path, f"label,p_x,p_y,patient,group\n{rows}"))
    assert predictions.groups.tolist() == [0, 0, 1, 1, 2, 2, 3, 3] and predictions.extra == ["given_group"]
