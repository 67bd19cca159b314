"""Reading tables as people save them, and writing tables that a spreadsheet shows as they are."""

import csv
import functools
import io
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer
import pandas as pd

from calfuse.errors import CalfuseError, first_line
from calfuse.scans.files import write_text

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
MAX_TABLE_BYTES = 50_000_000
MAX_ROWS = 500_000
_HEADER_WITHIN = 50
# openpyxl makes an object of every cell in a sheet's range, empty or not.
_MAX_CELLS = 5_000_000
_FORMULA_START = r"'*[=+\-@\t\r]"
_OTHER_NAMES = {
    "path": ("file", "filename", "filepath", "image", "imagepath", "imageid"),
    "label": ("class",),
    "mask": ("maskpath", "maskfile", "segmentation"),
    "patient": ("patientid", "subject", "subjectid", "participant", "participantid", "caseid", "patientno"),
}
Cells = Iterable[Sequence[object]]
Numbered = Iterator[tuple[int, list[str]]]


def read_table(
    path: Path, required: Sequence[str], optional: Sequence[str] = (), encoding: str | None = None
) -> pd.DataFrame:
    """Every cell as stripped text, indexed by its line in the file. Required and optional columns get our names."""
    known = [*required, *optional]
    try:
        headed = [found for rows in _readings(path, encoding) if (found := _find_header(rows, required, known))]
        # A sheet of notes may name a column too, but the data names more of them.
        counts = [len(set(header) & set(known)) for header, _ in headed]
        if path.suffix.lower() == ".xlsx" and counts.count(max(counts, default=0)) > 1:
            raise CalfuseError(f"{path} has several sheets with such columns. Hide the others, or save one as CSV.")
        if headed:
            header, rows = headed[counts.index(max(counts))]
            return _frame(path, header, dict(islice(((line, row) for line, row in rows if any(row)), MAX_ROWS + 1)))
    except CalfuseError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise.
        raise CalfuseError(f"Cannot read the table {path}: {first_line(error)}. Save it as CSV or xlsx.") from error
    raise CalfuseError(f"{path} has no header row with the columns {' and '.join(required)}. Add one above the data.")


@functools.lru_cache(1024)
def column_key(name: str) -> str:
    """The same for `Patient ID` and `patient_id`."""
    return re.sub(r"[\W_]", "", name).casefold()


def encoding_hint(text: str) -> str:
    """For a message about a path or class that did not match."""
    advice = " If its letters look wrong, give the table's --encoding, such as cp1251 or shift_jis."
    return "" if text.isascii() else advice


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write CSV. Text that a spreadsheet would run gets a leading apostrophe, which `read_table` removes."""
    text = table.select_dtypes(exclude=["number", "bool"])
    safe = table.assign(**{name: text[name].map(_as_text) for name in text}).rename(columns=_as_text)
    write_text(path, safe.to_csv(index=False, lineterminator="\r\n"))


def _as_text(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and re.match(_FORMULA_START, cell) else cell


def _readings(path: Path, encoding: str | None) -> Iterator[Cells]:
    """Each way to read the file as rows: a workbook's visible sheets, or text under each separator."""
    if path.suffix.lower() == ".xlsx":
        import openpyxl  # It takes a third of a second.

        with zipfile.ZipFile(path) as archive:
            check_bytes(path, sum(member.file_size for member in archive.infolist()))
        book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), data_only=True)
        yield from (_sheet_rows(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible")
        return
    check_bytes(path, path.stat().st_size)
    pages = [encoding] if encoding else ["utf_8", "utf_16", "cp1252"]
    text = charset_normalizer.from_path(path, cp_isolation=pages, threshold=10).best()
    if text is None:
        raise CalfuseError(f"{path} is not text in {' or '.join(pages)}. Give its --encoding, such as shift_jis.")
    for separator in ",;\t|":
        yield _text_rows(io.StringIO(str(text), newline="").readlines(), separator)


def _text_rows(lines: list[str], separator: str) -> Cells:
    """A quotation mark that is never closed would swallow the rows below it."""
    read = functools.partial(csv.reader, delimiter=separator, skipinitialspace=True)
    rows, start = read(lines), 0
    for row in rows:
        try:
            list(read(lines[start : rows.line_num] if rows.line_num > start + 1 else [], strict=True))
        except csv.Error:
            raise csv.Error(f"line {start + 1} opens a quotation mark that is not closed") from None
        start = rows.line_num
        yield row


def _sheet_rows(sheet: Any) -> Cells:
    """A cell that is merged downwards shows on every row that it spans."""
    if sheet.max_row * sheet.max_column > _MAX_CELLS:
        raise CalfuseError(f"The sheet {sheet.title} spans {sheet.dimensions}. Delete its unused rows and columns.")
    merged = {cell: span.start_cell for span in sheet.merged_cells for cell in span.left}
    for row in sheet.iter_rows():
        cells = (merged.get((cell.row, cell.column), cell) for cell in row)
        yield [_shown(cell.value, cell.number_format) for cell in cells]


def _find_header(rows: Cells, required: Sequence[str], known: Sequence[str]) -> tuple[list[str], Numbered] | None:
    """The header, and the rows under it by their line."""
    numbered = enumerate(([_clean(cell) for cell in row] for row in rows), 1)
    with suppress(csv.Error):  # Under the wrong separator, a quotation mark can swallow the file.
        for _, cells in islice(numbered, _HEADER_WITHIN):
            if set(required) <= set(header := _column_names(cells, known)):
                return header, numbered
    return None


def check_bytes(path: Path, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise CalfuseError(f"{path} is past the limit of {MAX_TABLE_BYTES // 10**6} MB a table. Split it.")


def _shown(value: object, number_format: str | None) -> object:
    """Excel stores a patient shown as 007 as the number 7 with the format 000."""
    padded = isinstance(value, int) and number_format and set(number_format) == {"0"}
    return str(value).zfill(len(number_format or "")) if padded else value


def _clean(cell: object) -> str:
    return re.sub(f"^'(?={_FORMULA_START})", "", "" if cell is None else str(cell).strip().rstrip("\0"))


def _column_names(cells: Sequence[str], known: Sequence[str]) -> list[str]:
    names = [column_key(cell) for cell in cells]
    # Where a table has several names for one column, such as patient_id and case_id, the first listed is ours.
    ours = {
        next((other for other in _OTHER_NAMES.get(name, ()) if other in names), name): name
        for name in known
        if name not in names
    }
    ours |= {name.replace("_", ""): name for name in known}
    return [ours.get(name, cell) for name, cell in zip(names, cells, strict=True)]


def _frame(path: Path, header: list[str], rows: Mapping[int, list[str]]) -> pd.DataFrame:
    if len(rows) > MAX_ROWS:
        raise CalfuseError(f"{path} is past the limit of {MAX_ROWS:,} rows a table. Split it.")
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise CalfuseError(f"{path} has more than one {repeated[0]} column. Rename or remove all but one.")
    for line, row in rows.items():
        if any(row[len(header) :]):
            raise CalfuseError(
                f"{path}, line {line}, has more cells than the header. Quote cells that hold a separator."
            )
    if not rows:
        raise CalfuseError(f"{path} has a header but no rows.")
    cells = [(row + [""] * len(header))[: len(header)] for row in rows.values()]
    return pd.DataFrame(cells, index=list(rows), columns=header, dtype=str).drop(columns="", errors="ignore")
