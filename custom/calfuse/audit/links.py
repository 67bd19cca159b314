"""Links from one set to another, and the groups within a set."""

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from calfuse.audit.fingerprints import Fingerprints
from calfuse.audit.similarity import COPY, SIMILAR, close_pairs

LINKS = ("copy", "same_patient", "similar", "none", "unknown")


def link_to(images: Fingerprints, reference: Fingerprints) -> pd.DataFrame:
    """For each image, its `link` to the reference, the `nearest` row there, and their `similarity`."""
    identities = images.identities()
    shared = identities["image"][identities["identity"].isin(reference.identities()["identity"])]
    return _links(close_pairs(images.thumbnails, reference.thumbnails), shared, len(images.table))


def link_within(images: Fingerprints, pairs: pd.DataFrame) -> pd.DataFrame:
    """The same as `link_to`, from each image to the rest of its own set, given the set's `close_pairs`."""
    identities = images.identities()
    return _links(pairs, identities["image"][identities["identity"].duplicated(keep=False)], len(images.table))


def _links(pairs: pd.DataFrame, sharing_a_patient: pd.Series, count: int) -> pd.DataFrame:
    best = pairs.sort_values("similarity", ascending=False, kind="stable").drop_duplicates("image")
    best = best.set_index("image").reindex(range(count))
    conditions = [best["similarity"] >= COPY, best.index.isin(sharing_a_patient), best["similarity"] >= SIMILAR]
    link = np.select(conditions, LINKS[:3], "none")
    return pd.DataFrame({"link": link, "nearest": best["other"].astype("Int64"), "similarity": best["similarity"]})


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


def name_nearest(links: pd.DataFrame, reference: Fingerprints) -> pd.DataFrame:
    """Links as a table shows them, with `nearest` as a path."""
    nearest = links["nearest"].map(reference.names()).fillna("")
    return links.assign(nearest=nearest, similarity=links["similarity"].round(4))
