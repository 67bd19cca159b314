"""The packaged bundle's folder: weights, exports, configs, code and licence."""

import copy
import hashlib
import io
import json
import re
import shutil
import warnings
import zipfile
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path
from typing import Any

import onnxruntime
import torch
import yaml
from torch import Tensor, nn

from calfuse.errors import CalfuseError, first_line
from calfuse.inference.description import Description
from calfuse.inference.model import Model
from calfuse.inference.onnx_network import graph_path, has_graph
from calfuse.locations import CONFIGS, PACKAGE, ROOT
from calfuse.runs.onnx_export import TOLERANCE, example_images, write_graph
from calfuse.settings.commands import COMMANDS
from calfuse.settings.records import TrainSettings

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
    if has_graph(checkpoint):
        shutil.copyfile(graph_path(checkpoint), folder / "models" / "model.onnx")
    inference = yaml.safe_load(COMMANDS["predict"].config.read_bytes()) | {"trust_code": trust_code}
    for name, content in (("inference", inference), ("metadata", _metadata(description))):
        (folder / "configs" / f"{name}.json").write_text(json.dumps(content, indent=4) + "\n")
    training = TrainSettings.declared()
    recipe = {name: value for name, value in description.recipe.items() if name in training}
    overlay, header = description.recipe.get("overlay", {}), "# The recipe of this model. Lay it over train.yaml.\n"
    if missing := [at for at in description.recipe.get("changed_wiring", ()) if at not in overlay]:
        header += f"# These parts were changed too, and are not given here: {json.dumps(missing)}\n"
    text = yaml.safe_dump(recipe | overlay, sort_keys=False)
    (folder / "configs" / "train_settings.yaml").write_text(header + text)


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
    # The first three have keys of their own. ONNX Runtime may be installed under another name, as onnxruntime-gpu.
    versions = {name: version(name) for name in names if name not in ("monai", "numpy", "torch", "onnxruntime")}
    return versions | {"onnxruntime": onnxruntime.__version__}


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


class _Map(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor) -> Tensor:
        return self.model.outputs(image)["map"].sigmoid()


def save_torchscript(model: nn.Module, path: Path) -> None:
    """Without the debug records, which hold the paths of this machine's source files."""
    buffer = io.BytesIO()
    torch.jit.save(torch.jit.script(copy.deepcopy(model)), buffer)  # Scripting may swap a part for its trace.
    with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                target.writestr(name, source.read(name))


@torch.no_grad()
def export_formats(model: Model, folder: Path) -> dict[str, float]:
    """Write TorchScript and ONNX beside the folder's model.pt. Returns each file's largest difference from `model`."""
    images, differences = example_images(model), {}
    modules = {"model.ts": model, "map.ts": _Map(model).eval()} if model.locates() else {"model.ts": model}
    for name, module in modules.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                # `Model.outputs` is plain Python, which only a trace can follow.
                traced = torch.jit.trace(module, images[:2], check_trace=False) if name == "map.ts" else module
                save_torchscript(traced, folder / name)
                loaded = torch.jit.load(folder / name)
        except (RuntimeError, torch.jit.frontend.FrontendError) as error:
            raise CalfuseError(f"This network cannot be exported: {first_line(error)}") from error
        differences[name] = max(float((loaded(part) - module(part)).abs().max()) for part in (images[:1], images[1:]))
        if not differences[name] <= TOLERANCE:
            raise CalfuseError(f"{name} differs from the model by {differences[name]:.2g}, over {TOLERANCE:g}.")
    return differences | {"model.onnx": write_graph(model, folder / "model.pt")}
