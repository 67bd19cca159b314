import io
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageEnhance, ImageOps

from calfuse.datasets.decoding import thumbnail
from calfuse.evaluation.audit import similarity
from calfuse.evaluation.audit.fingerprints import Fingerprints
from calfuse.evaluation.audit.links import find_groups
from calfuse.evaluation.audit.similarity import COPY, close_pairs
from calfuse.scans.phantoms import CLASSES, phantom
from commands import calfuse
from generated import dicom, save, write_nifti

PICTURES = [Image.fromarray(phantom(CLASSES[k % 4], k, size=256)) for k in range(24)]


def recompressed(picture):
    picture.save(buffer := io.BytesIO(), "JPEG", quality=30)
    return Image.open(buffer)


CHANGES = {
    **{turn.name: lambda picture, turn=turn: picture.transpose(turn) for turn in Image.Transpose},
    "smaller": lambda picture: picture.resize((140, 170)),
    "padded": lambda picture: ImageOps.expand(picture, (90, 10, 30, 50)),
    "white frame": lambda picture: ImageOps.expand(picture, 30, 255),
    "recompressed": recompressed,
    "flatter": lambda picture: ImageEnhance.Contrast(picture).enhance(0.6),
    "gamma": lambda picture: picture.point(lambda value: 255 * (value / 255) ** 1.3),
    "several": lambda picture: recompressed(ImageOps.expand(ImageOps.mirror(picture), 20).resize((200, 200))),
}


def thumbnails(pictures):
    return np.stack([thumbnail(np.asarray(picture)) for picture in pictures])


@pytest.mark.parametrize("change", CHANGES)
def test_an_altered_copy_matches_its_original_and_no_other_patient(change):
    pairs = close_pairs(thumbnails(map(CHANGES[change], PICTURES)), thumbnails(PICTURES))
    copies = pairs[pairs["similarity"] >= COPY]
    assert copies["image"].tolist() == copies["other"].tolist() == list(range(24))


@pytest.mark.parametrize("border, colour", [(0, 0), (60, 0), (400, 0), (60, 255)])
def test_a_shared_frame_makes_no_copies(border, colour):
    assert close_pairs(thumbnails(ImageOps.expand(p, border, colour) for p in PICTURES))["similarity"].max() < COPY


def test_more_copies_than_the_shortlist_or_a_block_holds_form_one_group():
    views = thumbnails([PICTURES[0], recompressed(PICTURES[0]), PICTURES[1]]).repeat([20, 20, 1], 0)
    noise = np.random.default_rng(0).integers(256, size=(250, 2, 64, 64), dtype=np.uint8)
    table = pd.DataFrame({"path": "a", "patient": "", "digest": "", "volume": ""}, index=range(291))
    assert find_groups(Fingerprints(table, np.concatenate([noise, views]))).tolist() == [*range(250), *[250] * 40, 251]


def test_a_large_set_is_searched_by_cells_and_its_turned_copies_are_still_found(monkeypatch):
    originals = thumbnails(Image.fromarray(phantom(CLASSES[k % 4], k)) for k in range(240))
    noise = np.random.default_rng(0).integers(-6, 7, (80, 2, 64, 64))
    copies = np.rot90((originals[::3] + noise).clip(0, 255).astype(np.uint8), axes=(2, 3))
    for name, value in {"EXHAUSTIVE_UP_TO": 0, "CELL_SIZE": 8, "PROBES": 4}.items():
        monkeypatch.setattr(similarity, name, value)
    compared, neighbourhoods = [], similarity.neighbourhoods
    monkeypatch.setattr(
        similarity, "neighbourhoods", lambda *sets: compared.append(list(neighbourhoods(*sets))) or compared[-1]
    )
    across = close_pairs(copies, originals).query("similarity >= @COPY")
    assert across[["image", "other"]].to_numpy().tolist() == [[k, 3 * k] for k in range(80)]
    assert sum(len(rows) * len(members) for rows, members in compared[0]) < 0.3 * 80 * 240
    within = close_pairs(np.concatenate([originals, copies])).query("similarity >= @COPY")
    assert {tuple(sorted(pair)) for pair in zip(within["image"], within["other"], strict=True)} == {
        (3 * k, 240 + k) for k in range(80)
    }


def audited(folder, **settings):
    calfuse("audit", output_dir=folder / "out", **settings)
    return pd.read_csv(folder / "out" / "audit.csv", keep_default_na=False)


def test_one_set_shows_its_duplicates_conflicts_blanks_and_unreadable_files(tmp_path):
    files = {
        "glioma/a": PICTURES[0],
        "glioma/b": PICTURES[0].rotate(90),
        "glioma/c": PICTURES[1],
        "pituitary/d": PICTURES[1],
    }
    for name, picture in (files | {"pituitary/e": Image.new("L", (9, 9)), "pituitary/f": PICTURES[2]}).items():
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        picture.save(tmp_path / "set" / name, "PNG")
    (tmp_path / "set" / "pituitary" / "g").touch()
    table = audited(tmp_path, dataset_dir=tmp_path / "set")
    assert table["link"].tolist() == ["copy"] * 4 + ["none", "none", ""]
    assert table["problem"].tolist() == [
        "",
        "duplicate of a",
        "label conflict: its copy d is labelled pituitary",
        "label conflict: its copy c is labelled glioma; duplicate of c",
        "blank",
        "",
        "is empty",
    ]


def test_patients_come_from_tables_dicom_headers_and_volumes(tmp_path):
    values = [np.asarray(picture) for picture in PICTURES]
    for k, patient in enumerate(["A", "A", "B", "C", "D"]):
        save(dicom(values[k], PatientID=patient), tmp_path / f"{k}.dcm")
    write_nifti(tmp_path / "v.nii", values[5:7])
    shutil.copy(tmp_path / "v.nii", tmp_path / "w.nii")
    (tmp_path / "seen.csv").write_text("path,patient,slice\n0.dcm\n2.dcm,007\nv.nii,,0\n")
    (tmp_path / "new.csv").write_text("path,patient,slice\n1.dcm\n3.dcm,007\n4.dcm,7\nw.nii,,1\n")
    table = audited(tmp_path, dataset_dir=tmp_path / "new.csv", reference_dir=tmp_path / "seen.csv")
    assert table["link"].tolist() == ["same_patient", "same_patient", "none", "same_patient"]
    assert [name.rpartition("/")[2] for name in table["nearest"].drop(2)] == ["0.dcm", "2.dcm", "v.nii slice 0"]


@pytest.mark.integration
def test_the_papers_test_set_overlaps_its_training_set(tmp_path, real_data):
    out = calfuse("audit", dataset_dir=real_data / "bt-mri", reference_dir=real_data / "brisc2025", output_dir=tmp_path)
    assert "Read 1311 slices. Unreadable files: 0" in out and "Read 5000 slices. Unreadable files: 0" in out
    links = pd.read_csv(tmp_path / "audit.csv")["link"]
    assert (links == "copy").sum() >= 580 and (links != "none").sum() >= 900


@pytest.mark.integration
def test_briscs_test_split_loads_and_no_copy_joins_two_patients(tmp_path, real_data):
    table = audited(tmp_path, dataset_dir=real_data / "brisc2025", split="test").set_index("path")
    copies = table[(table["link"] == "copy") & (table["patient"] != "")]
    assert len(table) == 1000 and (table["link"] != "").all() and len(copies)
    assert (table["patient"][copies["nearest"]].to_numpy() == copies["patient"]).all()
