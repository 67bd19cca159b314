"""Links to a reference or to a model's training images, and the groups, duplicates and conflicting labels in a set."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from calfuse.datasets.slices import load_slices
from calfuse.evaluation.audit.fingerprints import Fingerprints
from calfuse.evaluation.audit.similarity import COPY, SIMILAR, close_pairs, pair_similarity
from calfuse.scans.catalog.classes import class_key
from calfuse.scans.catalog.columns import LINKS
from calfuse.scans.catalog.public import public_patient
from calfuse.scans.catalog.sources import find_labelled


def link_to(images: Fingerprints, reference: Fingerprints | None, pairs: pd.DataFrame | None = None) -> pd.DataFrame:
    """Each image's `link` to the reference, or else within its set, with its `nearest` row and their `similarity`."""
    pairs = close_pairs(images.thumbnails, reference.thumbnails if reference else None) if pairs is None else pairs
    best, related = (_best(part, len(images.table)) for part in (pairs, _same_patient(images, reference, pairs)))
    conditions = [best["similarity"] >= COPY, related["other"].notna(), best["similarity"] >= SIMILAR]
    link = np.select(conditions, LINKS[:3], "none")
    best = best.mask(pd.Series(link == "same_patient"), related, axis=0)
    return pd.DataFrame({"link": link, "nearest": best["other"].astype("Int64"), "similarity": best["similarity"]})


def _best(pairs: pd.DataFrame, count: int) -> pd.DataFrame:
    best = pairs.sort_values("similarity", ascending=False, kind="stable").drop_duplicates("image")
    return best.set_index("image")[["other", "similarity"]].reindex(range(count)).astype(float)


def _same_patient(images: Fingerprints, reference: Fingerprints | None, pairs: pd.DataFrame) -> pd.DataFrame:
    """The close pairs that share an identity, and for an image that has none of those, another pair that does."""
    ours, theirs = images.identities(), (reference or images).identities().rename(columns={"image": "other"})
    close = pairs.merge(ours, on="image").merge(theirs, on=["other", "identity"])
    rest = ours[~ours["image"].isin(close["image"])].merge(theirs.groupby("identity").head(2), on="identity")
    rest = rest if reference else rest[rest["image"] != rest["other"]]
    similarity = pair_similarity(images.thumbnails[:, 0], (reference or images).thumbnails[:, 0], rest)
    return pd.concat([close, rest.assign(similarity=similarity)])


def find_groups(images: Fingerprints, pairs: pd.DataFrame | None = None) -> np.ndarray:
    """Number the groups that patients, volumes, copies and similar slices join, in order of first appearance.

    Likeness short of a copy never joins two known patients, or scans registered to one template would all merge.
    """
    pairs = close_pairs(images.thumbnails) if pairs is None else pairs
    patient = images.table["patient"].to_numpy()
    unknown = (patient[pairs["image"]] == "") | (patient[pairs["other"]] == "")
    joined = pairs[(pairs["similarity"] >= COPY) | ((pairs["similarity"] >= SIMILAR) & unknown)]
    identities = images.identities()
    first = identities.groupby("identity")["image"].transform("first")
    ends = np.concatenate([joined["image"], identities["image"]]), np.concatenate([joined["other"], first])
    graph = coo_array((np.ones(len(ends[0])), (ends[0].astype(int), ends[1].astype(int))), shape=(len(patient),) * 2)
    return connected_components(graph, directed=False)[1]


def find_leaks(images: Fingerprints) -> pd.DataFrame:
    """For a set with splits: by the row of each test image, its link to the other splits, as a table shows it."""
    is_test = images.table["split"] == "test"
    if is_test.all() or not is_test.any():
        return pd.DataFrame(columns=["link", "nearest", "similarity"])
    rest = images.where(~is_test)
    return name_nearest(link_to(images.where(is_test), rest), rest).set_axis(images.table.index[is_test])


def name_nearest(links: pd.DataFrame, reference: Fingerprints) -> pd.DataFrame:
    """Links as a table shows them, with `nearest` as a path."""
    nearest = links["nearest"].map(reference.names()).fillna("")
    return links.assign(nearest=nearest, similarity=links["similarity"].round(4))


def find_problems(
    images: Fingerprints, pairs: pd.DataFrame, reference: Fingerprints | None, links: pd.DataFrame
) -> pd.DataFrame:
    """Each image's `problem`, if any, and only its `kinds`. `pairs` are within the set; `links` go to the reference."""
    found: dict[int, dict[str, str]] = defaultdict(dict)
    labels, volumes, names = images.table["label"], images.table["volume"], images.names()
    # Of several copies, the original is the one for training, and then the one with the shortest name.
    is_test = images.table.get("split", pd.Series("", labels.index)) == "test"
    rank = list(zip(is_test, images.table["path"].map(lambda path: len(Path(path).name)), labels.index, strict=True))
    for image in np.flatnonzero(~images.thumbnails.any((1, 2, 3))).tolist():
        found[image]["blank"] = "blank"

    def check_labels(image: int, label: str, name: str) -> None:
        if label and labels[image] and class_key(label) != class_key(labels[image]):
            found[image].setdefault("label conflict", f"label conflict: its copy {Path(name).name} is labelled {label}")

    for image, other, _ in pairs[pairs["similarity"] >= COPY].sort_values("other").itertuples(index=False):
        if volumes[image] and volumes[image] == volumes[other]:  # Neighbouring thin slices are that alike.
            continue
        check_labels(image, labels[other], names[other])
        if rank[other] < rank[image]:
            found[image].setdefault("duplicate", f"duplicate of {Path(names[other]).name}")
    if reference:
        their_names = reference.names()
        for image, other in links["nearest"][links["link"] == "copy"].items():
            check_labels(image, reference.table["label"][other], their_names[other])
    each = [sorted(found[image].items(), reverse=True) for image in range(len(labels))]
    return pd.DataFrame(
        {"problem": "; ".join(text for _, text in own), "kinds": "; ".join(kind for kind, _ in own)} for own in each
    )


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


def read_fingerprints(
    source: Path, split: str, class_map: Mapping[str, str] | None, encoding: str | None = None
) -> tuple[Fingerprints, pd.DataFrame]:
    """A set's fingerprints and its unreadable files. For `train`, that is all that a model would have seen."""
    entries = find_labelled(source, split, class_map, labels_required=False, held_out=["validation"], encoding=encoding)
    slices = load_slices(entries, size=1, whole_volumes=True)
    return Fingerprints.of(slices), slices.unreadable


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
