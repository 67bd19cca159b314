"""The table that trains the shipped model: BRISC2025 by patient, the Decathlon, and slices of tumor-free volumes."""

from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
from PIL import Image, ImageOps
from slabs import slab_rows

from calfuse import Classifier
from calfuse.datasets.slices import load_slices
from calfuse.datasets.splits import assign_splits
from calfuse.evaluation.audit.fingerprints import Fingerprints
from calfuse.evaluation.audit.links import find_groups
from calfuse.scans.catalog.sources import find_labelled
from calfuse.scans.formats.reader import read_scan
from calfuse.scans.preprocessing.head import Survey

# How often a training slice is listed, each time for another augmented view. Gliomas vary most.
VIEWS = {"glioma": 2, "meningioma": 2, "pituitary": 1, "no_tumor": 1}
# Slices drawn from each tumor-free training volume, in the sagittal, coronal and axial plane.
SLICES = {"ixi": (4, 4, 8), "stripped": (3, 3, 14), "tumor_free": (20, 20, 120)}
# Of a validation volume, this share as many. They show the calibration what an ordinary scan looks like.
VALIDATION_SHARE = 0.25
# A slab is hard if the starting model gives a tumor more than this probability.
HARD_ABOVE = 0.2
# Decathlon patients that `calfuse audit` links, at a similarity of 0.85 and perhaps through another, to a slice of a
# measuring set. They may be other visits of those patients.
LINKED = [67, 124, 125, 133, 139, 141, 147, 148, 152, 179, 180, 201, 202, 203, 204, 205, 208, 211, 245, 247, 248]


def brisc_rows(brisc: Path) -> pd.DataFrame:
    slices = load_slices(find_labelled(brisc, "all"), 1)
    groups = find_groups(Fingerprints.of(slices))
    splits = assign_splits(slices.table, groups, {"test": 0.2, "validation": 0.1}, seed=43)
    table = slices.table[["path", "label", "patient"]].assign(split=splits)
    # BRISC calls all of its slices T1. This list, which is model-labelled, names the tumor-free ones that are not.
    sequences = pd.read_csv(Path(__file__).with_name("brisc_sequences.csv"), index_col="stem")["sequence"]
    return table.assign(sequence=[sequences.get(Path(path).stem, "") for path in table["path"]])


def tumor_free_rows(outside: Path, copies: Path) -> pd.DataFrame:
    """A volume is cut in the plane that its header names, so each other plane needs a copy with another header."""
    random, rows = np.random.default_rng(43), []
    copies.mkdir(parents=True, exist_ok=True)
    for name, counts in SLICES.items():
        for volume in pd.read_csv(outside / name / "volumes.csv").query("split != 'test'").itertuples():
            image = nibabel.as_closest_canonical(nibabel.load(outside / name / volume.path))
            thick = max(image.header.get_zooms()) > 2.5
            for axis in [2] if thick else range(3):
                path = copies / f"{name}-{volume.patient}-{axis}.nii"
                image.header.set_dim_info(slice=axis)
                nibabel.save(image, path)
                count = counts[axis] if volume.split == "train" else round(VALIDATION_SHARE * counts[axis])
                known = {"label": "no_tumor", "patient": f"{name}-{volume.patient}", "split": volume.split}
                rows += [known | {"path": path, "slice": one, "sequence": "T1"} for one in _draw(path, count, random)]
    return pd.DataFrame(rows)


def decathlon_rows(outside: Path, copies: Path, split: str) -> pd.DataFrame:
    """Its slices are stored with the front of the head at the bottom, so these are upright copies."""
    rows = pd.read_csv(outside / "decathlon" / "slices.csv").query("split == @split")
    rows = rows[~rows["patient"].isin([f"BRATS_{number:03}" for number in LINKED])]
    for name in [*rows["path"], *rows["mask"]]:
        (copies / name).parent.mkdir(parents=True, exist_ok=True)
        ImageOps.flip(Image.open(outside / "decathlon" / name)).save(copies / name)
    paths = {column: [copies / name for name in rows[column]] for column in ("path", "mask")}
    return rows.assign(**paths, mask_labels="2 3", sequence="contrast T1")


def _draw(path: Path, count: int, random: np.random.Generator) -> list[int]:
    """Slices spread evenly over the head, from a random start."""
    slices = read_scan(path).slices
    survey = Survey(list(slices.values()))
    shown = [number for number, values in slices.items() if survey.shows_head(values)]
    return [shown[int(place)] for place in (np.arange(count) + random.random()) * len(shown) / count]


def with_hard_slabs(slabs: pd.DataFrame, checkpoint: Path, work: Path) -> pd.DataFrame:
    """A slab in which the starting model sees something is listed a second time."""
    slabs[["path", "slice"]].to_csv(work / "slabs.csv", index=False)
    answers = Classifier.load(checkpoint).predict(work / "slabs.csv")
    return pd.concat([slabs, slabs[(1 - answers["p_no_tumor"] > HARD_ABOVE).to_numpy()]])


def write_training_table(brisc: Path, outside: Path, start: Path, table: Path) -> None:
    rows = brisc_rows(brisc)
    rows = rows.loc[rows.index.repeat(rows["label"].map(VIEWS).where(rows["split"] == "train", 1))]
    decathlon = decathlon_rows(outside, table.with_name("decathlon"), "train")
    decathlon = decathlon.loc[decathlon.index.repeat(VIEWS["glioma"])]
    slabs = with_hard_slabs(slab_rows(outside, table.with_name("slabs")), start, table.parent)
    rows = pd.concat([rows, decathlon, tumor_free_rows(outside, table.with_name("planes")), slabs])
    rows.astype({"slice": "Int64"}).to_csv(table, index=False)
