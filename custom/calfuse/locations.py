"""Where the configs and shipped files lie: in a wheel, a packaged bundle or a checkout."""

from importlib.metadata import distribution
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
ROOT = next(
    folder for folder in (PACKAGE / "shipped", PACKAGE.parent, PACKAGE.parents[1]) if (folder / "configs").is_dir()
)
CONFIGS = ROOT / "configs"
BUNDLE = ROOT / "bundle"
# As a checkpoint, the model that came with calfuse, unless a folder has that name.
SHIPPED = "shipped"


def in_package(package: str, name: str) -> Path:
    """A data file of an installed package, found without importing it."""
    return Path(str(distribution(package).locate_file(f"{package}/{name}")))
