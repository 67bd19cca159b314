"""Reading and writing checkpoints. None runs code that its user has not trusted, and none is ever half written."""

import hashlib
import io
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from calfuse.errors import CalfuseError, first_line
from calfuse.inference import parts
from calfuse.inference.description import Description
from calfuse.inference.model import Ensemble, Model
from calfuse.locations import ROOT, Checkpoints, check_present, find_checkpoints
from calfuse.scans.files import write_bytes


def load_model(checkpoint: Checkpoints = None, bundle_root: str | Path = ROOT, trust_code: bool = False) -> Model:
    """Load `model.pt` strictly, in float32 and evaluation mode, with no download.

    A network or transform from outside calfuse, MONAI and timm is built only with `trust_code`. Several
    checkpoints make an ensemble.
    """
    models = [_load(path, trust_code) for path in find_checkpoints(checkpoint, bundle_root)]
    model, digest = models[0] if len(models) == 1 else Ensemble(models).eval(), hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.numpy().tobytes())
    model.weights_digest = digest.hexdigest()[:16]
    return model


def _load(path: Path, trust_code: bool) -> Model:
    weights = read_tensors(path)
    description = read_description(path, weights)
    try:
        if not trust_code:
            parts.refuse_untrusted([description.network, description.transforms])
        model = Model(parts.build(description.network), description)
        model.description = weights["description"]
        model.load_state_dict(weights)
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise ValueError("its weights are not finite")
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise CalfuseError(f"Cannot load {path}: {first_line(error).rstrip(':.')}.") from error
    return model.eval()


def read_description(path: Path, weights: dict[str, Any] | None = None) -> Description:
    weights = weights or read_tensors(path)
    try:
        return Description.from_json(bytes(weights["description"].tolist()))
    except CalfuseError as error:
        raise CalfuseError(f"Cannot load {path}: {error}.") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CalfuseError(f"{path} is not a calfuse model. Use the model.pt in a run's folder.") from error


def save_model(model: Model, path: Path, half_precision: bool = False) -> None:
    """Write a flat state dict, the only form that `ckpt_export`, `monai.bundle.load` and MONAI Label all read."""
    weights = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    if half_precision:
        # Vectors are too small to matter, and a batch norm's variance can leave float16's range.
        weights |= {name: w.half() for name, w in weights.items() if name.startswith("network.") and w.ndim > 1}
    write_tensors(weights, path)


def read_tensors(path: Path) -> dict[str, Any]:
    check_present(path)
    try:
        file = io.BytesIO(path.read_bytes())
        with zipfile.ZipFile(file) as archive:  # torch writes checksums, and never reads them.
            damaged = archive.testzip()
        with warnings.catch_warnings(action="ignore"):
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # Damage surfaces as any of pickle's, zip's and torch's errors.
        raise CalfuseError(f"{path} is truncated, unreadable or not a calfuse checkpoint.") from error
    if damaged:
        raise CalfuseError(f"{path} is damaged: its content does not match its checksums. Restore it from a copy.")
    return content if isinstance(content, dict) else {}


def write_tensors(content: dict[str, Any], path: Path) -> None:
    # torch.save turns a full disk into an obscure error of its own, so it writes to memory first.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    write_bytes(path, buffer.getbuffer())
