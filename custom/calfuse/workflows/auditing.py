"""`audit`: checking one set, or one against a reference."""

import logging
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from calfuse.audit.fingerprints import Fingerprints
from calfuse.audit.links import find_groups, link_to, link_within, name_nearest
from calfuse.audit.problems import find_problems
from calfuse.audit.similarity import close_pairs
from calfuse.datasets import public
from calfuse.datasets.slices import load_slices
from calfuse.datasets.sources import find_labelled
from calfuse.datasets.tables import write_table
from calfuse.report.audit import audit_findings, link_counts, write_audit_report
from calfuse.report.page import REPORT
from calfuse.report.pictures import Gallery, short
from calfuse.runs.folder import check_unused, claim, write_unreadable
from calfuse.settings.chosen import Chosen

logger = logging.getLogger(__name__)

AUDIT = "audit.csv"
_COLUMNS = ["path", "label", "problem", "link", "nearest", "similarity", "patient", "group"]


def audit(chosen: Chosen) -> None:
    folder, source, reference_dir = chosen["output_dir"], chosen["dataset_dir"], chosen["reference_dir"]
    check_unused(folder, (AUDIT, REPORT))
    if source is None:
        source = public.download(public.BT_MRI)
        reference_dir = reference_dir or public.download(public.BRISC, "reference_dir")
    split = chosen["split"] if chosen["split"] != "auto" else "test" if reference_dir else "all"
    images, unreadable = read_fingerprints(source, split, chosen["class_map"], chosen["encoding"])
    reference = None
    if reference_dir:
        reference_split = chosen["reference_split"].replace("auto", "train")
        reference, unreadable_there = read_fingerprints(
            reference_dir, reference_split, chosen["class_map"], chosen["encoding"]
        )

    pairs = close_pairs(images.thumbnails)
    links = link_to(images, reference) if reference else link_within(images, pairs)
    table = images.table.assign(
        problem=find_problems(images, pairs, reference, links),
        group=pd.array(find_groups(images, pairs), "Int64"),
        **name_nearest(links, reference or images),
    )
    table = pd.concat([table, unreadable.assign(link="", nearest="", patient="")], ignore_index=True)
    table = table[_COLUMNS + ["slice"] * int(table["slice"].notna().any())]

    logger.info("%s\n%s", link_counts(table).to_string(index=False), "\n".join(audit_findings(table, bool(reference))))
    about = short(str(source)) + (f" against {short(str(reference_dir))}" if reference else "")
    gallery = Gallery() if chosen["show_images"] else None
    with claim(folder, (AUDIT, REPORT)):
        write_table(table, folder / AUDIT)
        if reference:
            write_unreadable(pd.concat([unreadable, unreadable_there]), folder)
        logger.info("Report: %s", write_audit_report(folder, table, bool(reference), about, gallery))


def read_fingerprints(
    source: Path, split: str, class_map: Mapping[str, str] | None, encoding: str | None = None
) -> tuple[Fingerprints, pd.DataFrame]:
    """A set's fingerprints and its unreadable files. For `train`, that is all that a model would have seen."""
    entries = find_labelled(
        source, split, class_map, labels_required=False, with_held_out=["validation"], encoding=encoding
    )
    slices = load_slices(entries, size=1, whole_volumes=True)
    return Fingerprints.of(slices), slices.unreadable
