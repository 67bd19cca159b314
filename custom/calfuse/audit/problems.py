"""What is wrong with single images of a set: blanks, duplicates and copies whose labels disagree."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd

from calfuse.audit.fingerprints import Fingerprints
from calfuse.audit.similarity import COPY
from calfuse.catalog.classes import class_key


def find_problems(
    images: Fingerprints, pairs: pd.DataFrame, reference: Fingerprints | None, links: pd.DataFrame
) -> pd.DataFrame:
    """Each image's `problem`, if any, and only its `kinds`. `pairs` are within the set; `links` go to the reference."""
    found: dict[int, dict[str, str]] = defaultdict(dict)
    labels, volumes, names = images.table["label"], images.table["volume"], images.names()
    for image in np.flatnonzero(~images.thumbnails.any((1, 2, 3))).tolist():
        found[image]["blank"] = "blank"

    def check_labels(image: int, label: str, name: str) -> None:
        if label and labels[image] and class_key(label) != class_key(labels[image]):
            found[image].setdefault("label conflict", f"label conflict: its copy {Path(name).name} is labelled {label}")

    for image, other, _ in pairs[pairs["similarity"] >= COPY].sort_values("other").itertuples(index=False):
        if volumes[image] and volumes[image] == volumes[other]:  # Neighbouring thin slices are that alike.
            continue
        check_labels(image, labels[other], names[other])
        if other < image:
            found[image].setdefault("duplicate", f"duplicate of {Path(names[other]).name}")
    if reference:
        their_names = reference.names()
        for image, other in links["nearest"][links["link"] == "copy"].items():
            check_labels(image, reference.table["label"][other], their_names[other])
    each = [sorted(found[image].items(), reverse=True) for image in range(len(labels))]
    return pd.DataFrame(
        {"problem": "; ".join(text for _, text in own), "kinds": "; ".join(kind for kind, _ in own)} for own in each
    )
