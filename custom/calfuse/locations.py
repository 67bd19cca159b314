"""Where the configs and shipped files lie, in a wheel, a bundle or a checkout, and what a `checkpoint` names."""

import os
from collections.abc import Sequence
from pathlib import Path

from calfuse.errors import CalfuseError

PACKAGE = Path(__file__).resolve().parent
ROOT = next(
    folder for folder in (PACKAGE / "shipped", PACKAGE.parent, PACKAGE.parents[1]) if (folder / "configs").is_dir()
)
CONFIGS = ROOT / "configs"
BUNDLE = ROOT / "bundle"
# As a checkpoint, each names a model that came with calfuse: the one for whole scans, and the paper's network.
SHIPPED, FUSION = "shipped", "fusion"
# Other people's work, whose terms are in its NOTICES.txt.
THIRD_PARTY = PACKAGE / "third_party"
TEMPLATE = THIRD_PARTY / "icbm152.nii.gz"
Checkpoints = str | Path | Sequence[str | Path] | None


def is_shipped(checkpoint: object) -> bool:
    """A file or folder of the same name comes first."""
    return str(checkpoint) in (SHIPPED, FUSION) and not Path(str(checkpoint)).exists()


def find_checkpoints(checkpoint: Checkpoints, bundle_root: str | Path = ROOT) -> list[Path]:
    """Each named file, each run folder's best model, and the model of every fold of a cross-validation."""
    if checkpoint is None or is_shipped(checkpoint):
        return [BUNDLE / "models" / FUSION / "model.pt" if str(checkpoint) == FUSION else _shipped(bundle_root)]
    if not isinstance(checkpoint, str | Path):
        return [path for one in checkpoint for path in find_checkpoints(one, bundle_root)]
    if not Path(checkpoint).is_dir():
        return [Path(checkpoint)]
    return sorted(Path(checkpoint).glob("fold-*/model.pt")) or [Path(checkpoint, "model.pt")]


def find_checkpoint(checkpoint: Checkpoints, bundle_root: str | Path = ROOT) -> Path:
    """The named file, a run folder's best model, or else the model that came with the bundle."""
    if len(paths := find_checkpoints(checkpoint, bundle_root)) != 1:
        raise CalfuseError(
            f"This takes one checkpoint, and was given {len(paths)}. Only predict and evaluate take several."
        )
    return paths[0]


def check_present(checkpoint: Path) -> None:
    if not os.path.isfile(checkpoint):
        raise CalfuseError(f"The checkpoint {checkpoint} does not exist.")
    if checkpoint.stat().st_size < 1024 and checkpoint.read_bytes().startswith(b"version https://git-lfs"):
        raise CalfuseError(f"{checkpoint} is a Git LFS pointer, and not the weights. Run `git lfs pull` beside it.")


def _shipped(bundle_root: str | Path) -> Path:
    for folder in (Path(bundle_root), ROOT, BUNDLE):
        if (folder / "models" / "model.pt").is_file():
            return folder / "models" / "model.pt"
    raise CalfuseError("This copy of calfuse has no model of its own. Pass --checkpoint RUN/model.pt.")
