"""The bundle's folder: weights, configs, code and licence."""

import json
import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from calfuse.locations import CONFIGS, PACKAGE, ROOT
from calfuse.runs.description import Description
from calfuse.settings.commands import COMMANDS

# MONAI Label takes a bundle's task from its folder's name.
BUNDLE_NAME = "calfuse_classification"
_REQUIRED = (
    "charset-normalizer filelock fire huggingface-hub imagecodecs jinja2 matplotlib nibabel openpyxl pandas pillow "
    "pydicom pylibjpeg pylibjpeg-libjpeg pylibjpeg-openjpeg pytorch-ignite pyyaml safetensors scipy tensorboard "
    "tifffile timm tqdm"
)


def write_bundle(checkpoint: Path, description: Description, folder: Path) -> None:
    """Everything that running the bundle needs. `package` adds the exports and the model card."""
    shutil.copytree(PACKAGE, folder / "calfuse", ignore=shutil.ignore_patterns("__pycache__", "shipped"))
    shutil.copytree(CONFIGS, folder / "configs")
    shutil.copyfile(ROOT / "LICENSE", folder / "LICENSE")
    (folder / "models").mkdir()
    shutil.copyfile(checkpoint, folder / "models" / "model.pt")
    for name, content in (("inference", _inference(description)), ("metadata", _metadata(description))):
        (folder / "configs" / f"{name}.json").write_text(json.dumps(content, indent=4) + "\n")
    training = COMMANDS["train"].settings()
    recipe = {name: value for name, value in description.recipe.items() if name in training}
    header = "# The settings that this model was trained with. Lay them over train.yaml.\n"
    if wiring := description.recipe.get("changed_wiring"):
        header += f"# An overlay also changed these parts, and must be laid over it too: {json.dumps(wiring)}\n"
    (folder / "configs" / "train_settings.yaml").write_text(header + yaml.safe_dump(recipe, sort_keys=False))


def _inference(description: Description) -> dict[str, Any]:
    config = yaml.safe_load(COMMANDS["predict"].config.read_bytes())
    config["preprocessing"]["transforms"][0]["size"] = description.image_size
    return config


def _metadata(description: Description) -> dict[str, Any]:
    metadata = json.loads((CONFIGS / "metadata.json").read_bytes())
    formats = metadata["network_data_format"]
    formats["inputs"]["image"]["spatial_shape"] = [description.image_size] * 2
    formats["outputs"]["pred"] |= {
        "num_channels": len(description.classes),
        "channel_def": dict(enumerate(description.classes)),
    }
    return metadata | {
        "monai_version": version("monai"),
        "pytorch_version": version("torch").partition("+")[0],
        "numpy_version": version("numpy"),
        "required_packages_version": {name: version(name) for name in _REQUIRED.split()},
        "data_source": "See docs/README.md.",
        "eval_metrics": {f"validation_{name}": value for name, value in description.validation.items()},
    }
