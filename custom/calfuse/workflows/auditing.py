"""`audit`: checking one set, or one against a reference."""

import logging

import pandas as pd

from calfuse.evaluation.audit.links import find_groups, find_leaks, find_problems, link_to, link_within, name_nearest
from calfuse.evaluation.audit.similarity import close_pairs
from calfuse.evaluation.audit.training_images import read_fingerprints
from calfuse.report.audit import audit_findings, link_counts, write_audit_report
from calfuse.report.page import REPORT
from calfuse.report.pictures import Gallery, short_path
from calfuse.runs.folder import check_unused, claim, write_unreadable
from calfuse.scans.catalog import public
from calfuse.scans.tables import write_table
from calfuse.settings.records import AuditSettings

logger = logging.getLogger(__name__)

AUDIT = "audit.csv"
_COLUMNS = ["path", "label", "problem", "link", "nearest", "similarity", "patient", "group"]


def audit(chosen: AuditSettings) -> None:
    folder, source, reference_dir = chosen.output_dir, chosen.dataset_dir, chosen.reference_dir
    check_unused(folder, (AUDIT, REPORT))
    if source is None:
        source = public.download(public.BT_MRI)
        reference_dir = reference_dir or public.download(public.BRISC, "reference_dir")
    split = chosen.split if chosen.split != "auto" else "test" if reference_dir else "any"
    images, unreadable = read_fingerprints(source, split, chosen.class_map, chosen.encoding)
    reference = None
    if reference_dir:
        reference_split = chosen.reference_split.replace("auto", "train")
        reference, unreadable_there = read_fingerprints(
            reference_dir, reference_split, chosen.class_map, chosen.encoding
        )

    pairs = close_pairs(images.thumbnails)
    links = link_to(images, reference) if reference else link_within(images, pairs)
    leaks = name_nearest(links, reference) if reference else find_leaks(images)
    table = images.table.assign(
        **find_problems(images, pairs, reference, links),
        group=pd.array(find_groups(images, pairs), "Int64"),
        **name_nearest(links, reference or images),
        leak=leaks["link"],
        leak_source=leaks["nearest"],
    )
    table = pd.concat(
        [table, unreadable.assign(link="", nearest="", patient="", kinds="unreadable")], ignore_index=True
    )
    columns = [*_COLUMNS, *(name for name in ("slice", "leak") if table[name].notna().any())]

    logger.info("%s\n%s", "\n".join(audit_findings(table)), link_counts(table).to_string(index=False))
    subtitle = short_path(str(source)) + (f" against {short_path(str(reference_dir))}" if reference else "")
    gallery, subtitle = (Gallery(), subtitle) if chosen.show_images else (None, "Without images or names.")
    with claim(folder, (AUDIT, REPORT)):
        write_table(table[columns], folder / AUDIT)
        if reference:
            write_unreadable(pd.concat([unreadable, unreadable_there]), folder)
        logger.info("Report: %s", write_audit_report(folder, table, bool(reference), subtitle, gallery))
