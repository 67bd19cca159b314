"""The images that a model was trained on, against which a test set is audited."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from calfuse.datasets.slices import load_slices
from calfuse.evaluation.audit.fingerprints import Fingerprints
from calfuse.evaluation.audit.links import find_groups, link_to, name_nearest
from calfuse.scans.catalog.public import public_patient
from calfuse.scans.catalog.sources import find_labelled

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingImages:
    """What a model has seen, as far as that is at hand. `searched` says in words which part of a reference that is."""

    images: Fingerprints | None
    complete: bool
    searched: str = ""
    # The public sets' patients that it has seen, which a shipped model lists in place of its images.
    patients: Collection[str] = ()

    def audit(self, images: Fingerprints) -> pd.DataFrame:
        """Each image's link to these, and its group."""
        links = pd.DataFrame({"link": ["unknown"] * len(images.table)})
        if self.images:
            links = name_nearest(link_to(images, self.images), self.images)
        if not self.complete:
            links["link"] = links["link"].replace("none", "unknown")
        if self.patients:
            patients = images.table["digest"].map(public_patient).to_numpy()
            known = (links["link"] == "unknown") & (patients != "")
            links.loc[known, "link"] = np.where(np.isin(patients[known], list(self.patients)), "same_patient", "none")
        return links.assign(group=find_groups(images))


def reference_fingerprints(
    source: Path, split: str, encoding: str | None, evaluated: Collection[Path]
) -> tuple[Fingerprints, str]:
    """By default all of it, less its own test split where that is what is being evaluated."""
    if split not in ("auto", "all"):
        return read_fingerprints(source, split, None, encoding)[0], f"The audit searched the reference's {split} split."
    entries = find_labelled(source, "any", labels_required=False, encoding=encoding)
    kept = [entry for entry in entries if not (entry.split == "test" and entry.path in evaluated)]
    splits = sorted({entry.split for entry in kept} - {""})
    searched = f"The audit searched these splits of the reference: {', '.join(splits)}." if splits else ""
    return Fingerprints.of(load_slices(kept or entries, size=1, whole_volumes=True)), searched


def read_fingerprints(
    source: Path, split: str, class_map: Mapping[str, str] | None, encoding: str | None = None
) -> tuple[Fingerprints, pd.DataFrame]:
    """A set's fingerprints and its unreadable files. For `train`, that is all that a model would have seen."""
    entries = find_labelled(
        source, split, class_map, labels_required=False, with_held_out=["validation"], encoding=encoding
    )
    slices = load_slices(entries, size=1, whole_volumes=True)
    return Fingerprints.of(slices), slices.unreadable
