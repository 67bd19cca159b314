"""The packaged bundle's folder: weights, exports, code, licence and model card."""

import copy
import hashlib
import io
import re
import shutil
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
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
from calfuse.locations import PACKAGE, ROOT
from calfuse.report.phrases import format_interval, format_value
from calfuse.report.slice_conclusions import LINK_NAMES, NAMES
from calfuse.runs.bundle_configs import write_configs, write_metadata
from calfuse.runs.onnx_export import TOLERANCE, Exported, example_images, write_graph

# MONAI Label takes a bundle's task from its folder's name.
BUNDLE_NAME = "calfuse_classification"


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
