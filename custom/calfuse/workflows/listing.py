"""`list`: studies.csv, before any scan is judged."""

import logging

from calfuse.errors import CalfuseError
from calfuse.runs import folder as run
from calfuse.scans.catalog.series_selection import check_series_setting
from calfuse.scans.catalog.sources import find_unlabelled
from calfuse.scans.catalog.studies import find_studies
from calfuse.scans.catalog.studies_table import STUDIES, listed_rows, studies_table
from calfuse.scans.tables import write_table
from calfuse.settings.records import ListSettings

logger = logging.getLogger(__name__)


def list_studies(chosen: ListSettings) -> None:
    source, folder = chosen.dataset_dir, chosen.output_dir
    if source is None:
        raise CalfuseError("Nothing to list. Pass --dataset_dir with a file, a folder or a table.")
    run.check_unused(folder, [STUDIES])
    entries = find_unlabelled(source, encoding=chosen.encoding, frame=chosen.frame)
    studies = find_studies(entries, source if source.is_dir() else source.parent)
    check_series_setting(studies, chosen.series)
    table = studies_table([row for study in studies for row in listed_rows(study, chosen.series, known=())])
    with run.claim(folder, [STUDIES]):
        write_table(table, folder / STUDIES)
    logger.info(
        "Found %d series, of which %d would be judged, in %d studies. For %d, something is guessed from a name.\n"
        "Correct what is wrong in %s, and give that table to predict as --dataset_dir.",
        len(table),
        table["judged"].sum(),
        table["study"][table["judged"]].nunique(),
        (table["guessed"] != "").sum(),
        folder / STUDIES,
    )
