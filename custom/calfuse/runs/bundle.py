"""The packaged bundle's folder: weights, exports, code, model card, and configs with none of the user's paths."""

import copy
import hashlib
import io
import json
import re
import shutil
import warnings
import zipfile
from collections.abc import Mapping
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path
from typing import Any

import jinja2
import onnxruntime
import torch
import yaml
from monai.data import save_net_with_metadata
from torch import nn

from calfuse import __version__
from calfuse.errors import CalfuseError, first_line
from calfuse.evaluation.summary import Summary
from calfuse.inference.description import Description
from calfuse.inference.model import Model
from calfuse.inference.onnx_network import Graph, graph_path
from calfuse.locations import CONFIGS, PACKAGE, ROOT
from calfuse.report.phrases import format_interval, format_value
from calfuse.report.slice_conclusions import LINK_NAMES, NAMES
from calfuse.runs.onnx_export import TOLERANCE, Exported, example_images, write_graph
from calfuse.scans.files import write_text
from calfuse.settings.commands import COMMANDS, LOCAL_SETTINGS, Command
from calfuse.settings.configs import Config, merged, read_config, shareable, stored_setting
from calfuse.settings.fine_tuning import RECIPES

# MONAI Label takes a bundle's task from its folder's name.
BUNDLE_NAME = "calfuse_classification"
_METADATA = "metadata.json"
_OWN_MODEL = {
    "_target_": "calfuse.runs.load_model",
    "checkpoint": "@checkpoint",
    "bundle_root": "@bundle_root",
    "trust_code": "@trust_code",
}


def write_bundle(
    checkpoint: Path, description: Description, folder: Path, trust_code: bool = False, **about: Any
) -> Mapping[str, Any]:
    """Everything that running the bundle needs. `about` goes into its metadata, which is returned.

    `trust_code` is for a server on this machine. Whoever receives a bundle decides that for themselves.
    """
    shutil.copytree(PACKAGE, folder / "calfuse", ignore=shutil.ignore_patterns("__pycache__", "shipped"))
    shutil.copyfile(ROOT / "LICENSE", folder / "LICENSE")
    (folder / "models").mkdir()
    shutil.copyfile(checkpoint, folder / "models" / "model.pt")
    if Graph.beside(checkpoint):
        shutil.copyfile(graph_path(checkpoint), folder / "models" / "model.onnx")
    write_configs(description, folder / "configs", trust_code)
    return write_metadata(description, folder / "configs", **about)


def write_large_files(folder: Path, url: str) -> None:
    """The model zoo keeps no weights in its repository. It downloads them by this list, and checks those it finds."""
    files = []
    for path in sorted((folder / "models").iterdir()):
        address, digest = url and f"{url.rstrip('/')}/{path.name}", hashlib.sha256(path.read_bytes()).hexdigest()
        files.append({"path": f"models/{path.name}", "url": address, "hash_val": digest, "hash_type": "sha256"})
    header = "" if url else "# Before submitting to the model zoo, publish these files and fill in each url.\n"
    (folder / "large_files.yml").write_text(header + yaml.safe_dump({"large_files": files}, sort_keys=False))


def save_torchscript(model: nn.Module, path: Path, metadata: Mapping[str, Any] | None = None) -> None:
    """Without the debug records, which hold the paths of this machine's source files."""
    buffer = io.BytesIO()
    scripted = torch.jit.script(copy.deepcopy(model))  # Scripting may swap a part for its trace.
    save_net_with_metadata(scripted, buffer, include_config_vals=False, meta_values=metadata)
    with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                target.writestr(name, source.read(name))


@torch.no_grad()
def export_formats(model: Model, folder: Path, metadata: Mapping[str, Any]) -> dict[str, float]:
    """Write TorchScript and ONNX beside the folder's model.pt. Returns each file's largest difference from `model`."""
    images, differences = example_images(model), {}
    outline = Exported(model, lambda model, image: model.outputs(image)["map"].sigmoid()).eval()
    modules = {"model.ts": model, "map.ts": outline} if model.locates() else {"model.ts": model}
    for name, module in modules.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                # `Model.outputs` is plain Python, which only a trace can follow.
                traced = torch.jit.trace(module, images[:2], check_trace=False) if name == "map.ts" else module
                save_torchscript(traced, folder / name, metadata)
                loaded = torch.jit.load(folder / name)
        except (RuntimeError, torch.jit.frontend.FrontendError) as error:
            raise CalfuseError(f"This network cannot be exported: {first_line(error)}") from error
        differences[name] = max(float((loaded(part) - module(part)).abs().max()) for part in (images[:1], images[1:]))
        if not differences[name] <= TOLERANCE:
            raise CalfuseError(f"{name} differs from the model by {differences[name]:.2g}, over {TOLERANCE:g}.")
    return differences | {"model.onnx": write_graph(model, folder / "model.pt")}


def write_docs(description: Description, test: Summary | None, folder: Path) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["text"] = _markdown_text
    environment.globals |= {"show": format_value, "span": format_interval, "names": NAMES, "link_names": LINK_NAMES}
    folder.mkdir()
    for template, name in (("card.md", "README.md"), ("data_license.txt", "data_license.txt")):
        text = environment.get_template(template).render(model=description, test=test, version=__version__)
        (folder / name).write_text(text, encoding="utf-8")


def _markdown_text(value: object) -> str:
    return re.sub(r"([\\`*\[\]<>|&]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(str(value).split()))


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
