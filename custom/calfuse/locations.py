"""Where the configs and shipped files lie: in a wheel, a packaged bundle or a checkout."""

from pathlib import Path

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


def is_shipped(checkpoint: object) -> bool:
    """A file or folder of the same name comes first."""
    return str(checkpoint) in (SHIPPED, FUSION) and not Path(str(checkpoint)).exists()
