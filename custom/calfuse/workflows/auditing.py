"""`audit`: checking one set, or one against a reference."""

import pandas as pd

from calfuse.evaluation.audit.links import (
    find_groups,
    find_leaks,
    find_problems,
    link_to,
    name_nearest,
    read_fingerprints,
)
from calfuse.evaluation.audit.similarity import close_pairs
from calfuse.report.audit import write_audit_report
from calfuse.report.page import REPORT, Page
from calfuse.report.pictures import Gallery, short_path
from calfuse.runs.folder import check_unused, claim, write_unreadable
from calfuse.scans.catalog import public
from calfuse.scans.tables import write_table
from calfuse.settings.records import AuditSettings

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
        split = chosen.reference_split.replace("auto", "train")
        reference, unreadable_there = read_fingerprints(reference_dir, split, chosen.class_map, chosen.encoding)

    pairs = close_pairs(images.thumbnails)
    links = link_to(images, reference, None if reference else pairs)
    leaks = name_nearest(links, reference) if reference else find_leaks(images)
    table = images.table.assign(
        **find_problems(images, pairs, reference, links),
        group=pd.array(find_groups(images, pairs), "Int64"),
        **name_nearest(links, reference or images),
        leak=leaks["link"],
        leak_source=leaks["nearest"],
    )
    unread = unreadable.assign(link="", nearest="", patient="", kinds="unreadable")
    table = pd.concat([table, unread], ignore_index=True)
    columns = [*_COLUMNS, *(name for name in ("slice", "leak") if table[name].notna().any())]

    page = Page(folder, "Without images or names.")
    if chosen.show_images:
        against = f" against {short_path(str(reference_dir))}" if reference else ""
        page = Page(folder, short_path(str(source)) + against, gallery=Gallery())
    with claim(folder, (AUDIT, REPORT)):
        write_table(table[columns], folder / AUDIT)
        if reference:
            write_unreadable(pd.concat([unreadable, unreadable_there]), folder)
        write_audit_report(page, table, bool(reference))
