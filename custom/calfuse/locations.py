"""Where the configs and shipped files lie: in a wheel, a packaged bundle or a checkout."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
ROOT = next(
    folder for folder in (PACKAGE / "shipped", PACKAGE.parent, PACKAGE.parents[1]) if (folder / "configs").is_dir()
)
CONFIGS = ROOT / "configs"
BUNDLE = ROOT / "bundle"
