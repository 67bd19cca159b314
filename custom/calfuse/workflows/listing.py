"""`list`: studies.csv, from the headers alone."""

import logging

from calfuse.catalog.choosing import check_wanted
from calfuse.catalog.listing import STUDIES, listed_rows
from calfuse.catalog.sources import find_unlabelled
from calfuse.catalog.studies import find_studies
from calfuse.errors import CalfuseError
from calfuse.results import folder as run
from calfuse.results.rows import Rows
from calfuse.settings.records import Listing
from calfuse.tables import write_table

logger = logging.getLogger(__name__)


def list_studies(chosen: Listing) -> None:
    source, folder = chosen.dataset_dir, chosen.output_dir
    if source is None:
        raise CalfuseError("Nothing to list. Pass --dataset_dir with a file, a folder or a table.")
    run.check_unused(folder, [STUDIES])
    entries = find_unlabelled(source, encoding=chosen.encoding, frame=chosen.frame)
    studies = find_studies(entries, source if source.is_dir() else source.parent)
    check_wanted(studies, chosen.series)
    table = Rows(studies=[row for study in studies for row in listed_rows(study, chosen.series)]).studies_table()
    with run.claim(folder, [STUDIES]):
        write_table(table, folder / STUDIES)
    logger.info(
        "Scans: %d. To be judged: %d. Verdicts to come: %d. With a guess from a name: %d.\n"
        "Correct what is wrong in %s, and give that table to predict as --dataset_dir.",
        len(table),
        table["judged"].sum(),
        table["study"][table["judged"]].nunique(),
        (table["guessed"] != "").sum(),
        folder / STUDIES,
    )
