"""`python -m calfuse.example`: a first report for someone with no scan, on lesions drawn into an average brain."""

import tempfile
from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage

from calfuse.cli import main
from calfuse.locations import TEMPLATE

# For each subject and session, a lesion's centre in MNI millimetres and its radius.
VISITS = {
    ("01", "1"): ((-30, 22, 26), 14),
    ("01", "2"): ((-30, 22, 26), 19),
    ("02", "1"): ((36, -50, 30), 12),
    ("03", "1"): ((0, 0, 0), 0),
}


def write_scan(path: Path, centre: tuple[int, int, int], radius: int) -> None:
    """The ICBM152 average brain, with a rough bright ring around a dark core."""
    template = nibabel.Nifti1Image.from_filename(TEMPLATE)
    values = template.get_fdata()
    places = nibabel.affines.apply_affine(template.affine, np.moveaxis(np.indices(values.shape), 0, -1))
    rough = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=values.shape), 4)
    apart = np.linalg.norm(places - centre, axis=-1) + 1.5 * rough / rough.std()
    if radius:
        values = np.select([apart < radius - 5, apart < radius], [0.5 * values, 1.7 * values], values)
    path.parent.mkdir(parents=True)
    nibabel.save(nibabel.Nifti1Image(ndimage.gaussian_filter(values, 0.7).astype(np.int16), template.affine), path)


def example(folder: Path) -> int:
    print("These are drawn lesions, not patients' scans. They show what calfuse writes, and not how well it does.")
    for (subject, session), lesion in VISITS.items():
        visit = folder / "example" / f"sub-{subject}" / f"ses-{session}"
        write_scan(visit / "anat" / f"sub-{subject}_ses-{session}_ce-gad_T1w.nii.gz", *lesion)
    return main(["predict", "--dataset_dir", str(folder / "example"), "--output_dir", str(folder / "results")])


if __name__ == "__main__":
    Path("runs").mkdir(exist_ok=True)
    raise SystemExit(example(Path(tempfile.mkdtemp(prefix="example-", dir="runs"))))
