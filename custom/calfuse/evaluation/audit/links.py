"""Links from one set to another, and the groups, duplicates and conflicting labels within a set."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from calfuse.evaluation.audit.fingerprints import Fingerprints
from calfuse.evaluation.audit.similarity import COPY, SIMILAR, close_pairs, pair_similarity
from calfuse.scans.catalog.classes import class_key
from calfuse.scans.catalog.columns import LINKS


def link_to(images: Fingerprints, reference: Fingerprints) -> pd.DataFrame:
    """For each image, its `link` to the reference, the `nearest` row there with that link, and their `similarity`."""
    return _links(images, reference, close_pairs(images.thumbnails, reference.thumbnails))


def link_within(images: Fingerprints, pairs: pd.DataFrame) -> pd.DataFrame:
    """The same as `link_to`, from each image to the rest of its own set, given the set's `close_pairs`."""
    return _links(images, None, pairs)


def _links(images: Fingerprints, reference: Fingerprints | None, pairs: pd.DataFrame) -> pd.DataFrame:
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
    similarity = pair_similarity(images.thumbnails, (reference or images).thumbnails, rest)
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
