"""A packaged bundle's configs. They have the default settings, and none of the user's paths or lists of data."""

import json
import re
import shutil
from collections.abc import Mapping
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path
from typing import Any

import onnxruntime
import yaml

from calfuse import __version__
from calfuse.inference.description import Description
from calfuse.locations import CONFIGS
from calfuse.scans.files import write_text
from calfuse.settings.commands import COMMANDS, LOCAL_SETTINGS, Command
from calfuse.settings.configs import Config, merged, read_config, shareable, stored_setting
from calfuse.settings.fine_tuning import RECIPES

_METADATA = "metadata.json"
_OWN_MODEL = {
    "_target_": "calfuse.runs.load_model",
    "checkpoint": "@checkpoint",
    "bundle_root": "@bundle_root",
    "trust_code": "@trust_code",
}


def write_configs(description: Description, folder: Path, trust_code: bool) -> None:
    folder.mkdir()
    shutil.copyfile(CONFIGS / "logging.conf", folder / "logging.conf")
    for command in COMMANDS.values():
        write_text(folder / command.file, command.text(yaml.safe_dump(_wiring(command), sort_keys=False)))
    for name in ("calibrated.yaml", *RECIPES.values()):
        overlay = {at: value for at, value in read_config(CONFIGS / name).items() if at not in LOCAL_SETTINGS}
        write_text(folder / name, yaml.safe_dump(shareable(overlay)[0], sort_keys=False))

    recipe, header = _recipe(description), "# The recipe of this model. Lay it over train.yaml.\n"
    if withheld := description.recipe.get("withheld"):
        header += f"# These parts named files or data, and are not given here: {json.dumps(withheld)}\n"
    write_text(folder / "train_settings.yaml", header + yaml.safe_dump(recipe, sort_keys=False))
    training = merged(read_config(folder / COMMANDS["train"].file), recipe)
    # `monai.bundle.load` puts the weights into train.json's network_def, so that must be the whole model.
    training = json.loads(json.dumps(training).replace("@network_def", "@untrained_def"))
    training |= {"untrained_def": training["network_def"], "network_def": _OWN_MODEL}
    for name, config in (("train", training), ("inference", read_config(folder / COMMANDS["predict"].file))):
        write_text(folder / f"{name}.json", json.dumps(config | {"trust_code": trust_code}, indent=4) + "\n")


def _wiring(command: Command) -> Config:
    wiring = command.wiring(read_config(command.config))
    groups: Config = {at: {} for at in ("train", "validate", "handlers") if isinstance(wiring.get(at), dict)}
    wiring = merged(groups, shareable(wiring)[0])
    return wiring | {"network_def": _OWN_MODEL} if command in (COMMANDS["predict"], COMMANDS["evaluate"]) else wiring


def _recipe(description: Description) -> Config:
    known = COMMANDS["train"].accepted()
    settings = {name: stored_setting(value) for name, value in description.recipe.items() if name in known}
    return settings | description.recipe.get("overlay", {})


def write_metadata(
    description: Description,
    folder: Path,
    test: Mapping[str, Any] | None = None,
    authors: str = "",
    model_version: str = "0.1.0",
) -> Config:
    """What is true of this model. `test` is the metrics.json of its evaluation."""
    metadata = read_config(CONFIGS / _METADATA)
    formats = metadata["network_data_format"]
    formats["inputs"]["image"]["spatial_shape"] = [description.image_size] * 2
    formats["outputs"]["pred"] |= {
        "num_channels": len(description.classes),
        "channel_def": {k: _inert(name) for k, name in enumerate(description.classes)},
    }
    scores = {f"validation_{name}": value for name, value in description.validation.items()}
    scores |= {f"test_{name}": test[name] for name in description.validation} if test else {}
    metadata |= {
        "version": model_version,
        "changelog": {model_version: f"Packaged by calfuse {__version__}."},
        "authors": _inert(authors) or "Not stated",
        "copyright": "The code is under Apache-2.0. docs/data_license.txt gives the terms of the weights.",
        "description": f"Classifies MRI slices as one of: {', '.join(description.classes)}.",
        "monai_version": version("monai"),
        "pytorch_version": version("torch").partition("+")[0],
        "numpy_version": version("numpy"),
        "required_packages_version": _requirements(),
        "data_source": "See docs/README.md.",
        "eval_metrics": scores,
    }
    write_text(folder / _METADATA, json.dumps(metadata, indent=4) + "\n")
    return metadata


def _inert(text: str) -> str:
    """MONAI would take a leading % for a macro, so it becomes the wide form, which matches the same class."""
    return re.sub("^%", "\uff05", text)


def _requirements() -> dict[str, str]:
    """The installed version of each dependency in pyproject.toml. A packaged bundle passes on its own list."""
    try:
        names = [re.split(r"[^\w.-]", line)[0] for line in requires("calfuse") or [] if "extra ==" not in line]
    except PackageNotFoundError:
        return read_config(CONFIGS / _METADATA)["required_packages_version"]
    # The first three have keys of their own. ONNX Runtime may be installed under another name, as onnxruntime-gpu.
    versions = {name: version(name) for name in names if name not in ("monai", "numpy", "torch", "onnxruntime")}
    return versions | {"onnxruntime": onnxruntime.__version__}
