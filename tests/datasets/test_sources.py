import json
import logging
import os

import numpy as np
import pytest
from PIL import Image

from calfuse import CalfuseError
from calfuse.datasets import decoding
from calfuse.datasets.slices import load_slices
from calfuse.scans.catalog.classes import absent_among, class_names
from calfuse.scans.catalog.sources import find_labelled, find_unlabelled
from generated import asymmetric, dicom, resize, save, write_nifti, write_series

FOUR = ["glioma", "meningioma", "no_tumor", "pituitary"]
STACK = [asymmetric(k) for k in range(3)]


def write(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(STACK[0]).save(root / name, "PNG")


def found(source, split="train", **options):
    return [(entry.path.name, entry.label) for entry in find_labelled(source, split, **options)]


@pytest.mark.parametrize("spelling", ["No Tumor", "notumor", "NO-TUMOUR", "normal", " Healthy "])
def test_usual_spellings_match(spelling):
    assert class_names([spelling, "glioma_tumor"], classes=FOUR) == {spelling: "no_tumor", "glioma_tumor": "glioma"}


def test_other_classes_match_across_case_and_keep_their_signs():
    names = class_names(["Grade II", "grade_ii", "IDH+", "IDH-", "IDH", "1-2", "12"])
    assert sorted(set(names.values())) == ["1-2", "12", "Grade II", "IDH", "IDH+", "IDH-"]


def test_an_unknown_class_is_named_and_class_map_mends_it():
    with pytest.raises(CalfuseError, match="Unknown class 'GBM'"):
        class_names(["GBM"], classes=FOUR)
    assert class_names(["GBM"], {"gbm": "Glioma"}, FOUR) == {"GBM": "glioma"}


def test_litter_is_ignored_and_misnamed_images_are_not(tmp_path):
    write(
        tmp_path, "glioma/a.png", "glioma/._a.png", "glioma/.ipynb_checkpoints/a.png", "__MACOSX/a.png", "Normal/b.txt"
    )
    for name in (".DS_Store", "glioma/Thumbs.db", "glioma/notes.txt"):
        (tmp_path / name).write_text("litter")
    assert found(tmp_path) == [("b.txt", "no_tumor"), ("a.png", "glioma")]


@pytest.mark.parametrize(
    "train, test",
    [("Training", "Testing"), ("brisc2025/classification_task/train", "brisc2025/classification_task/test")],
)
def test_a_download_gives_the_split_that_fits_and_says_so(tmp_path, caplog, train, test):
    write(
        tmp_path,
        f"{train}/glioma/a.png",
        f"{test}/notumor/b.png",
        f"{train}/../../segmentation_task/m.png" if "/" in train else f"{train}/glioma/a.png",
    )
    caplog.set_level(logging.INFO, "calfuse")
    assert found(tmp_path, held_out=["test"]) == [("a.png", "glioma")]
    assert found(tmp_path, "test") == [("b.png", "no_tumor")]
    assert "Using the test split" in caplog.text
    assert len(found(tmp_path, "all")) == 2


def test_a_test_folder_is_never_trained_on_by_default(tmp_path):
    write(tmp_path, "Testing/glioma/a.png")
    with pytest.raises(CalfuseError, match="no train split, only test"):
        found(tmp_path)


def test_windows_paths_are_found_beside_the_table(tmp_path):
    write(tmp_path, "glioma/a.png", "glioma/b.png", "c.png")
    (tmp_path / "t.csv").write_text(
        "path,label\n.\\glioma\\a.png,x\nC:\\Users\\me\\glioma\\b.png,x\nD:\\other\\c.png,x\n"
    )
    slices = load_slices(find_labelled(tmp_path / "t.csv", "all"), 64)
    assert slices.table["path"].tolist() == [str(tmp_path / "glioma" / name) for name in ("a.png", "b.png")]
    assert slices.unreadable["problem"].tolist() == ["does not exist"]


def test_a_decathlon_list_names_its_numbered_labels(tmp_path):
    listing = {"labels": {"0": "healthy", "1": "glioma"}, "training": [{"image": "./a.png", "label": 0}]}
    (tmp_path / "d.json").write_text(json.dumps(listing | {"test": [{"image": "b.png", "label": 1.0}, "c.png"]}))
    assert found(tmp_path / "d.json") == [("a.png", "no_tumor")]
    assert found(tmp_path / "d.json", "test") == [("b.png", "glioma")]
    (tmp_path / "d.json").write_text(json.dumps(listing | {"test": [{"image": "b.png", "label": 2}]}))
    with pytest.raises(CalfuseError, match="test item 1: .* no name for the label 2"):
        found(tmp_path / "d.json")


@pytest.mark.parametrize(
    "row, message",
    [("a.png,,,", "label is empty"), ("a.png,x,1.5,", "slice is '1.5'"), ("a.png,x,,dev", "split is 'dev'")],
)
def test_a_bad_cell_is_named_with_its_line(tmp_path, row, message):
    (tmp_path / "t.csv").write_text(f"path,label,slice,split\n\n{row}\n")
    with pytest.raises(CalfuseError, match=f"line 3: .*{message}"):
        found(tmp_path / "t.csv")


def test_a_row_can_name_one_slice_of_a_volume(tmp_path):
    write_nifti(tmp_path / "v.nii", STACK)
    files = write_series(tmp_path / "series", STACK)
    rows = f"v.nii,x,2.000000e+00\nseries,x,0\nv.nii,x,1.0\n{files[2]},x,2\nv.nii,x,3\n"
    (tmp_path / "t.csv").write_text(f"path,label,slice\n{rows}")
    slices = load_slices(find_labelled(tmp_path / "t.csv", "all"), 64)
    np.testing.assert_array_equal(slices.pixels(range(4)), [resize(STACK[k], 64) for k in (2, 0, 1, 2)])
    assert "has no slice 3" in slices.unreadable["problem"].item()


@pytest.mark.parametrize(
    "volume", [lambda at: write_nifti(at / "v.nii", STACK), lambda at: write_series(at / "s", STACK)]
)
def test_a_labelled_volume_is_refused_with_the_reason(tmp_path, volume):
    (tmp_path / "glioma").mkdir()
    volume(tmp_path / "glioma")
    with pytest.raises(CalfuseError, match="most slices of a volume do not show its tumor"):
        load_slices(find_labelled(tmp_path, "all"), 64)


def test_dicom_files_chosen_into_a_class_folder_are_slices(tmp_path):
    write_series(tmp_path / "glioma", STACK)
    assert len(load_slices(find_labelled(tmp_path, "all"), 64)) == 3


def test_every_unreadable_file_is_listed_with_its_cause(tmp_path):
    write(tmp_path, "good.png")
    (tmp_path / "a.png").touch()
    (tmp_path / "b.jpg").write_text("<html>")
    (tmp_path / "c.png").symlink_to("gone")
    save(dicom(STACK[0], PixelData=b"\0\0"), tmp_path / "d.dcm")
    slices = load_slices(find_unlabelled(tmp_path), 64)
    assert len(slices) == 1
    assert [text[:12] for text in slices.unreadable["problem"]] == [
        "is empty",
        "is not a JPE",
        "does not exi",
        "cannot be re",
    ]


def test_the_cache_is_reused_until_a_file_changes(tmp_path, monkeypatch):
    path = tmp_path / "a.bmp"
    Image.fromarray(STACK[0]).save(path)
    reads, read_scan = [], decoding.read_scan
    monkeypatch.setattr(decoding, "read_scan", lambda *path: reads.append(path) or read_scan(*path))

    def pixels():
        return load_slices(find_unlabelled(path), 64, tmp_path / "cache").pixels([0])[0]

    np.testing.assert_array_equal(pixels(), pixels())
    assert len(reads) == 1
    before = path.stat()
    Image.fromarray(STACK[1]).save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_array_equal(pixels(), resize(STACK[1], 64))


@pytest.mark.parametrize("damaged", ["*.slices", "*.json"])
def test_a_flipped_byte_in_the_cache_is_noticed(tmp_path, caplog, damaged):
    write(tmp_path, "a.png")
    entries = find_unlabelled(tmp_path / "a.png")
    digest = load_slices(entries, 64, tmp_path / "cache").table["digest"][0]
    (file,) = tmp_path.glob(f"cache/{damaged}")
    content = bytearray(file.read_bytes())
    content[120] ^= 1
    file.write_bytes(content)
    again = load_slices(entries, 64, tmp_path / "cache")
    np.testing.assert_array_equal(again.pixels([0])[0], resize(STACK[0], 64))
    assert again.table["digest"][0] == digest and "is damaged" in caplog.text


def test_split_folders_as_people_name_them_and_a_third_beside_them(tmp_path, caplog):
    write(tmp_path, "Training Set/glioma/a.png", "Test Set/glioma/b.png", "external/glioma/c.png")
    assert (found(tmp_path), found(tmp_path, "test")) == ([("a.png", "glioma")], [("b.png", "glioma")])
    assert f"leaving out {tmp_path / 'external'}" in caplog.text


def test_1_and_1_point_0_are_one_class(tmp_path):
    (tmp_path / "t.csv").write_text("path,label\na.png,1\nb.png,1.0\nc.png,10")
    assert [label for _, label in found(tmp_path / "t.csv")] == ["1", "1", "10"]


@pytest.mark.parametrize("encoding, word", [("cp1251", "глиома"), ("shift_jis", "神経膠腫")])
def test_another_code_page_is_read_when_named_and_named_when_not(tmp_path, encoding, word):
    write(tmp_path, f"{word}.png")
    (tmp_path / "t.csv").write_bytes(f"path,label\n{word}.png,{word}".encode(encoding))
    assert found(tmp_path / "t.csv", encoding=encoding) == [(f"{word}.png", word)]
    for classes in (None, [word, "x"]):
        with pytest.raises(CalfuseError, match="--encoding"):
            load_slices(find_labelled(tmp_path / "t.csv", "all", classes=classes), 8)


def test_none_and_negative_mean_no_tumor_unless_another_class_does():
    assert class_names(["Negative", "glioma"], classes=["glioma", "no_tumor"])["Negative"] == "no_tumor"
    assert class_names(["healthy"], classes=["lesion", "none"]) == {"healthy": "none"}
    assert [absent_among(names) for names in (["None", "a"], ["negative", "normal"])] == ["None", "normal"]
    with pytest.raises(CalfuseError, match="Unknown class 'negative'"):
        class_names(["negative", "normal"], classes=["glioma", "no_tumor"])
