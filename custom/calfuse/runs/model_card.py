"""The model card and the data licence, filled from a checkpoint's description."""

import json
import re
from pathlib import Path

import jinja2

from calfuse import __version__
from calfuse.errors import CalfuseError, first_line
from calfuse.evaluation.summary import Summary
from calfuse.inference.description import Description
from calfuse.metrics.tally import HEADLINE
from calfuse.report.phrases import format_interval, format_value
from calfuse.report.slice_conclusions import LINK_NAMES, NAMES


def write_docs(description: Description, test: Summary | None, folder: Path) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["text"] = _markdown_text
    environment.globals |= {"show": format_value, "span": format_interval, "names": NAMES, "link_names": LINK_NAMES}
    folder.mkdir()
    for template, name in (("card.md", "README.md"), ("data_license.txt", "data_license.txt")):
        text = environment.get_template(template).render(model=description, test=test, version=__version__)
        (folder / name).write_text(text, encoding="utf-8")


def read_test_results(path: Path, weights_digest: str) -> Summary:
    """The `metrics.json` of an evaluation of this very checkpoint, with these weights, calibration and rule."""
    try:
        summary = json.loads(path.read_bytes())
        missing = {*HEADLINE, "intervals", "model"} - set(summary)
    except (OSError, TypeError, ValueError) as error:
        raise CalfuseError(f"Cannot read {path}: {first_line(error)}") from error
    if missing or summary["model"] != weights_digest:
        raise CalfuseError(
            f"{path} is not the metrics.json of an evaluation of this checkpoint. Run `calfuse evaluate` on it."
        )
    return summary


def _markdown_text(value: object) -> str:
    return re.sub(r"([\\`*\[\]<>|&]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(str(value).split()))
