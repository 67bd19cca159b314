"""Submitted masks, in a folder or as DICOM SEG on a DICOMweb server."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monailabel.datastore import dicom
from monailabel.interfaces.datastore import Datastore, DefaultLabelTag

from calfuse.scans.masks.segments import read_segments


def segment_names(info: Mapping[str, Any], ours: Mapping[str, int]) -> dict[int, str]:
    """Slicer numbers the segments that remain, and says so in `label_info`. A mask without that has our values."""
    listed = info.get("label_info") or []
    submitted = {int(one.get("idx", place)): str(one["name"]) for place, one in enumerate(listed, 1)}
    return submitted or {value: name for name, value in ours.items()}


def name_segments_by_value(ours: Mapping[str, int]) -> None:
    """Label gives a mask's first value the first name of its list, so a lone meningioma would become a glioma."""
    convert = dicom.nifti_to_dicom_seg

    def by_value(series: str, mask: str, listed: list[dict[str, Any]] | None) -> str:
        names, others = segment_names({"label_info": listed}, ours), {one["name"]: one for one in listed or []}
        present = [names.get(value, "unknown") for value in sorted(read_segments(Path(mask)).values)]
        return convert(series, mask, [others.get(name, {"name": name}) for name in present])

    dicom.nifti_to_dicom_seg = by_value


def labelled_images(datastore: Datastore) -> list[str]:
    if isinstance(datastore, dicom.DICOMWebDatastore):
        datastore.datalist()  # It fetches the SEGs that were made elsewhere.
    return list(dict.fromkeys(datastore.get_labeled_images()))


def final_mask(image: str, datastore: Datastore) -> Path:
    """From a DICOMweb server it is the SEG itself, which has an id of its own and keeps the segments' names."""
    if not isinstance(datastore, dicom.DICOMWebDatastore):
        return Path(datastore.get_label_uri(image, DefaultLabelTag.FINAL))
    series = datastore.get_label_info(image, DefaultLabelTag.FINAL)["SeriesInstanceUID"]
    datastore.get_label_uri(series, DefaultLabelTag.FINAL, image)
    return min(Path(datastore._datastore.label_path(DefaultLabelTag.FINAL), series).iterdir())
