"""A report as data, and its rendering into one self-contained file."""

import base64
import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

from calfuse import __version__
from calfuse.files import atomic_file, write_text

REPORT = "report.html"


@dataclass(frozen=True)
class Plot:
    """Also saved as figures/NAME.png and .pdf."""

    name: str
    figure: Figure
    caption: str


@dataclass(frozen=True)
class Card:
    """Pictures side by side, with lines of text under them."""

    pictures: Sequence[Image.Image]
    lines: Sequence[str]


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    tables: Sequence[pd.DataFrame] = field(default_factory=list)
    plots: Sequence[Plot] = field(default_factory=list)
    cards: Sequence[Card] = field(default_factory=list)


def write_report(
    folder: Path, title: str, about: str, findings: Sequence[str], sections: Sequence[Section | None], note: str = ""
) -> Path:
    present = [section for section in sections if section]
    plots = {plot.name: _save(plot, folder / "figures") for section in present for plot in section.plots}
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["jpeg"] = _jpeg
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    page = template.render(
        title=title, about=about, note=note, findings=findings, sections=present, plots=plots, version=__version__
    )
    write_text(folder / REPORT, page)
    return folder / REPORT


def _save(plot: Plot, folder: Path) -> str:
    for kind in ("pdf", "png"):
        # A class name in a script that the font lacks is drawn as boxes; the tables still show it.
        with atomic_file(folder / f"{plot.name}.{kind}") as file, warnings.catch_warnings(action="ignore"):
            plot.figure.savefig(file, format=kind, dpi=200)
    return base64.b64encode((folder / f"{plot.name}.png").read_bytes()).decode()


def _jpeg(picture: Image.Image) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=88)
    return base64.b64encode(buffer.getvalue()).decode()
