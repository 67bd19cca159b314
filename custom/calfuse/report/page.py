"""A report as data, and its rendering into one self-contained file."""

import base64
import io
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import pandas as pd
from PIL import Image

from calfuse import __version__
from calfuse.files import atomic_file, write_text
from calfuse.report.latex import as_latex
from calfuse.tables import write_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REPORT = "report.html"
MOST_ROWS = 200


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
    tables: Sequence[pd.DataFrame] = field(default_factory=list)
    plots: Sequence[Plot] = field(default_factory=list)
    cards: Sequence[Card] = field(default_factory=list)
    name: str = ""
    # The data of the page's list and viewer, in viewer/.
    viewer: Mapping[str, Any] = field(default_factory=dict)


def write_report(
    folder: Path, title: str, subtitle: str, findings: Sequence[str], sections: Sequence[Section | None], note: str = ""
) -> Path:
    present = [section for section in sections if section]
    plots = {plot.name: _save(plot, folder / "figures") for section in present for plot in section.plots}
    tables = [_export_tables(section, folder / "tables") for section in present]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["jpeg"] = _jpeg
    template = environment.get_template("page.html")
    page = template.render(
        title=title,
        subtitle=subtitle,
        note=note,
        findings=findings,
        sections=present,
        plots=plots,
        tables=tables,
        version=__version__,
    )
    write_text(folder / REPORT, page)
    return folder / REPORT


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
