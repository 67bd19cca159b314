import csv
import io

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calfuse import CalfuseError
from calfuse.scans import tables
from calfuse.scans.tables import read_table, write_table

COLUMNS = ["path", "label", "patient"]
CELLS = st.text("abcé ü07,;\"'=+-@#._\\/", min_size=1, max_size=12).map(str.strip).filter(bool)


def read(path):
    return read_table(path, ["path", "label"], ["patient"])[COLUMNS].to_numpy().tolist()


@given(
    rows=st.lists(st.lists(CELLS.filter(lambda cell: cell[0] != "'"), min_size=3, max_size=3), min_size=1, max_size=5),
    separator=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    space=st.sampled_from(["", " "]),
    title=st.sampled_from([[], [["Cohort, path and label; 2024"], []]]),
    gap=st.sampled_from([[], [[]], [["", "", ""]]]),
    order=st.permutations(range(3)),
)
def test_a_table_reads_the_same_however_it_was_saved(
    tmp_path, rows, separator, encoding, ending, case, space, title, gap, order
):
    text = io.StringIO()
    header, *body = ([space + row[k] + space for k in order] for row in [[case(name) for name in COLUMNS], *rows])
    csv.writer(text, delimiter=separator, lineterminator=ending).writerows([*title, header, *gap, *body, *gap])
    (tmp_path / "a.csv").write_bytes(text.getvalue().encode(encoding))
    assert read(tmp_path / "a.csv") == rows


@given(st.lists(st.lists(CELLS, min_size=3, max_size=3), min_size=1, max_size=5))
def test_what_we_write_runs_no_formula_and_reads_back_whole(tmp_path, rows):
    write_table(pd.DataFrame(rows, columns=COLUMNS), tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(newline="", encoding="utf-8") as file:
        assert not [cell for row in csv.reader(file) for cell in row if cell[0] in "=+-@"]
    assert read(tmp_path / "a.csv") == rows


def test_excels_own_csv_keeps_its_accents_and_zeros(tmp_path):
    (tmp_path / "a.csv").write_bytes("File name;Class;Patient ID\r\nJosé.png;NA;007\r\n".encode("cp1252"))
    assert read(tmp_path / "a.csv") == [["José.png", "NA", "007"]]


def test_a_workbook_is_read_as_it_is_shown(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for row in (["Cohort"], [], ["Path", "Label", "Patient"], ["a.png", 1, "007"], ["b.png", "x", 8]):
        sheet.append(row)
    sheet["C5"].number_format = "000"
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx") == [["a.png", "1", "007"], ["b.png", "x", "008"]]


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("a.csv", "", "no header row"),
        ("a.csv", "a.png,glioma\n", "no header row with the columns path and label"),
        ("a.csv", "path,label\n", "no rows"),
        ("a.csv", "path,label,Label\na,b,c\n", "more than one label"),
        ("a.csv", "path,label\na,b\nc,d,e\n", "line 3"),
        ("a.csv", 'path,label\na,"b\nc,d\n', "quotation mark"),
        ("a.xlsx", "path,label\n", "Cannot read the table"),
    ],
)
def test_an_ambiguous_or_broken_table_gets_a_message(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(CalfuseError, match=message):
        read(tmp_path / name)


def test_an_oversized_table_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_TABLE_BYTES", 5)
    (tmp_path / "a.csv").write_text("path,label\na,b\n")
    with pytest.raises(CalfuseError, match="past the limit"):
        read(tmp_path / "a.csv")


def test_hidden_sheets_and_notes_are_passed_over_and_two_data_sheets_are_refused(tmp_path):
    book = openpyxl.Workbook()
    sheets = {"old": [COLUMNS, ["old.png", "x", 1]], "notes": [["path", "label"], ["where it is", "what it is"]]}
    for name, rows in (sheets | {"data": [COLUMNS, ["a.png", "x", 1]]}).items():
        book.create_sheet(name)
        for row in rows:
            book[name].append(row)
    book.save(tmp_path / "both.xlsx")
    book["old"].sheet_state = "hidden"
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx") == [["a.png", "x", "1"]]
    with pytest.raises(CalfuseError, match="several sheets"):
        read(tmp_path / "both.xlsx")
