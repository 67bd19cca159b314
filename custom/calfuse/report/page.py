"""A report as data, and its rendering into one self-contained file."""

import base64
import io
import logging
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
import pandas as pd
from PIL import Image

from calfuse import __version__
from calfuse.scans.files import atomic_file, write_text
from calfuse.scans.tables import write_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from calfuse.report.pictures import Gallery

logger = logging.getLogger(__name__)

REPORT = "report.html"
MAX_ROWS = 200

_LATEX = str.maketrans(
    {sign: "\\" + sign for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "±": r"$\pm$", "–": "--"}
)
# How many characters of each size fill a line of LaTeX's own article class.
_LINES = {r"\small": 68, r"\footnotesize": 76, r"\scriptsize": 82, r"\tiny": 96}


class Linked(str):
    """A finding that links to the section whose title is `section`."""

    section: str

    @classmethod
    def to(cls, title: str, text: str) -> "Linked":
        linked = cls(text)
        linked.section = title
        return linked


@dataclass(frozen=True)
class Plot:
    """Also saved as figures/NAME.png and .pdf."""

    name: str
    figure: "Figure"
    caption: str


@dataclass(frozen=True)
class Card:
    """Pictures side by side, with lines of text under them."""

    pictures: Sequence[Image.Image]
    lines: Sequence[str]


@dataclass(frozen=True)
class Section:
    """Its tables are also saved under tables/, as CSV and LaTeX, by its `name` or else its title."""

    title: str
    text: str = ""
    tables: Sequence[pd.DataFrame] = ()
    plots: Sequence[Plot] = ()
    cards: Sequence[Card] = ()
    name: str = ""
    # A part that `render` has made, such as the viewer.
    html: str = ""
    # The others are folded.
    is_open: bool = False


# Those that are None are left out.
Sections = Sequence[Section | None]


@dataclass(frozen=True)
class Page:
    """Where a report goes, and what heads it. With no `gallery`, it shows no patient's image or name.

    The terminal gets the findings, the `closing` lines and the report's path.
    """

    folder: Path
    subtitle: str = ""
    note: str = ""
    gallery: "Gallery | None" = None
    closing: Sequence[str] = ()

    def write(self, title: str, findings: Sequence[str], sections: Sections, echo: bool = True) -> None:
        """The page opens with its findings and, unless it starts with a viewer, the first figure of its sections."""
        present = [section for section in sections if section]
        is_viewer = bool(present and present[0].html and present[0].is_open)
        text = render(
            Path(__file__).with_name("page.html"),
            **vars(self),
            title=title,
            findings=findings,
            sections=present,
            plots={plot.name: _save(plot, self.folder / "figures") for section in present for plot in section.plots},
            leading=None if is_viewer else next((plot for section in present for plot in section.plots), None),
            is_viewer=is_viewer,
            tables=[_export_tables(section, self.folder / "tables") for section in present],
            version=__version__,
        )
        write_text(self.folder / REPORT, text)
        logger.info("%s", "\n".join([*(findings if echo else ()), *self.closing, f"Report: {self.folder / REPORT}"]))


def render(template: Path, **values: Any) -> str:
    """Every value is escaped."""
    loader = jinja2.FileSystemLoader(template.parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["jpeg"] = _jpeg
    return environment.get_template(template.name).render(**values)


def _export_tables(section: Section, folder: Path) -> list[str]:
    """Returns the files' names, without their endings."""
    title = re.sub(r"\W+", "_", section.name or section.title.lower(), flags=re.ASCII)[:60]
    names = [f"{title}_{number}" if number > 1 else title for number in range(1, len(section.tables) + 1)]
    for name, table in zip(names, section.tables, strict=True):
        write_table(table, folder / f"{name}.csv")
        write_text(folder / f"{name}.tex", as_latex(table))
    return names


def _save(plot: Plot, folder: Path) -> str:
    import matplotlib  # It takes half a second, and most of `predict`'s pages have no plot.

    for kind in ("pdf", "png"):
        # A class name in a script that the font lacks is drawn as boxes; the tables still show it.
        with (
            atomic_file(folder / f"{plot.name}.{kind}") as file,
            warnings.catch_warnings(action="ignore"),
            matplotlib.rc_context({"pdf.fonttype": 42}),  # Journals refuse Type 3 fonts.
        ):
            plot.figure.savefig(file, format=kind, dpi=200)
    return base64.b64encode((folder / f"{plot.name}.png").read_bytes()).decode()


def _jpeg(picture: Image.Image) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=88)
    return base64.b64encode(buffer.getvalue()).decode()


def as_latex(table: pd.DataFrame) -> str:
    """A table that is too wide gets columns that wrap, in the largest type in which its longest words fit."""
    rows = [[str(cell) for cell in row] for row in [table.columns, *table.to_numpy()]]
    whole = np.array([[len(cell) for cell in row] for row in rows]).max(0) + 3
    words = np.array([[max(map(len, cell.split()), default=0) for cell in row] for row in rows]).max(0) + 3
    size = next((name for name, line in _LINES.items() if words.sum() <= line), r"\tiny")
    columns, start = "l" * len(whole), ""
    if whole.sum() > _LINES[size]:
        widths = words + max(0, _LINES[size] - words.sum()) * (whole - words) / max(1, (whole - words).sum())
        shares = np.floor(1000 * widths / widths.sum()) / 1000
        columns, start = "".join(rf"p{{\dimexpr{share:g}\linewidth-2\tabcolsep}}" for share in shares), r"\raggedright "
    header, *body = (" & ".join(start + cell.translate(_LATEX) for cell in row) + r" \tabularnewline" for row in rows)
    opening = rf"{{{size}\setlength{{\tabcolsep}}{{3pt}}\noindent\begin{{tabular}}{{{columns}}}"
    return "\n".join([opening, r"\toprule", header, r"\midrule", *body, r"\bottomrule", "\\end{tabular}}\n"])
