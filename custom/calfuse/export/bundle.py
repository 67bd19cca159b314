"""The bundle's folder: weights, configs, code and licence."""

import hashlib
import json
import re
import shutil
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path
from typing import Any

import yaml

from calfuse.inference.description import Description
from calfuse.locations import CONFIGS, PACKAGE, ROOT
from calfuse.settings.commands import COMMANDS
from calfuse.settings.records import Training

# MONAI Label takes a bundle's task from its folder's name.
BUNDLE_NAME = "calfuse_classification"


def write_bundle(checkpoint: Path, description: Description, folder: Path, trust_code: bool = False) -> None:
    """Everything that running the bundle needs. `package` adds the exports and the model card.

    `trust_code` is for a server on this machine. Whoever receives a bundle decides that for themselves.
    """
    shutil.copytree(PACKAGE, folder / "calfuse", ignore=shutil.ignore_patterns("__pycache__", "shipped"))
    shutil.copytree(CONFIGS, folder / "configs")
    shutil.copyfile(ROOT / "LICENSE", folder / "LICENSE")
    (folder / "models").mkdir()
    shutil.copyfile(checkpoint, folder / "models" / "model.pt")
    inference = yaml.safe_load(COMMANDS["predict"].config.read_bytes()) | {"trust_code": trust_code}
    for name, content in (("inference", inference), ("metadata", _metadata(description))):
        (folder / "configs" / f"{name}.json").write_text(json.dumps(content, indent=4) + "\n")
    training = Training.declared()
    recipe = {name: value for name, value in description.recipe.items() if name in training}
    header = "# The settings that this model was trained with. Lay them over train.yaml.\n"
    if wiring := description.recipe.get("changed_wiring"):
        header += f"# An overlay also changed these parts, and must be laid over it too: {json.dumps(wiring)}\n"
    (folder / "configs" / "train_settings.yaml").write_text(header + yaml.safe_dump(recipe, sort_keys=False))


def write_large_files(folder: Path, url: str) -> None:
    """The model zoo keeps no weights in its repository. It downloads them by this list, and checks those it finds."""
    files = []
    for path in sorted((folder / "models").iterdir()):
        address, digest = url and f"{url.rstrip('/')}/{path.name}", hashlib.sha256(path.read_bytes()).hexdigest()
        files.append({"path": f"models/{path.name}", "url": address, "hash_val": digest, "hash_type": "sha256"})
    header = "" if url else "# Before submitting to the model zoo, publish these files and fill in each url.\n"
    (folder / "large_files.yml").write_text(header + yaml.safe_dump({"large_files": files}, sort_keys=False))


def _requirements() -> dict[str, str]:
    """The installed version of each dependency in pyproject.toml. A packaged bundle passes on its own list."""
    try:
        names = [re.split(r"[^\w.-]", line)[0] for line in requires("calfuse") or [] if "extra ==" not in line]
    except PackageNotFoundError:
        return json.loads((CONFIGS / "metadata.json").read_bytes())["required_packages_version"]
    return {name: version(name) for name in names if name not in ("monai", "numpy", "torch")}  # These have own keys.


def _metadata(description: Description) -> dict[str, Any]:
    metadata = json.loads((CONFIGS / "metadata.json").read_bytes())
    formats = metadata["network_data_format"]
    formats["inputs"]["image"]["spatial_shape"] = [description.image_size] * 2
    # MONAI would take a leading % for a macro, so it becomes the wide form, which matches the same class.
    formats["outputs"]["pred"] |= {
        "num_channels": len(description.classes),
        "channel_def": {k: re.sub("^%", "\uff05", name) for k, name in enumerate(description.classes)},
    }
    return metadata | {
        "monai_version": version("monai"),
        "pytorch_version": version("torch").partition("+")[0],
        "numpy_version": version("numpy"),
        "required_packages_version": _requirements(),
        "data_source": "See docs/README.md.",
        "eval_metrics": {f"validation_{name}": value for name, value in description.validation.items()},
    }
