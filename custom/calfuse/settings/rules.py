"""Each setting's type and range. A rule takes a value as typed, parsed or already converted."""

import codecs
import json
import os
import re
from collections import UserDict, UserString
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from calfuse.errors import CalfuseError
from calfuse.locations import SHIPPED

Rule = Callable[[Any], Any]


class _Expected(Exception):
    pass


def convert(name: str, value: Any) -> Any:
    """The value with its proper type. Free text comes back wrapped, because MONAI rewrites `#` in any plain string."""
    try:
        return RULES[name](value)
    except _Expected as expected:
        raise CalfuseError(f"{name} must be {expected}, not {str(value)[:200]!r}.") from None


def _flag(value: Any) -> bool:
    text = str(value).lower()
    if text not in ("true", "yes", "1", "false", "no", "0"):
        raise _Expected("true or false")
    return text in ("true", "yes", "1")


def _whole(low: int, high: int, step: int = 1) -> Rule:
    def rule(value: Any) -> int:
        if not re.fullmatch(r"\d{1,12}", str(value)) or not low <= int(value) <= high or int(value) % step:
            raise _Expected(f"{'a whole number' if step == 1 else f'a multiple of {step}'} from {low} to {high}")
        return int(value)

    return rule


def _number(low: float, high: float) -> Rule:
    def rule(value: Any) -> float:
        if not re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", str(value)) or not low <= float(value) <= high:
            raise _Expected(f"a number from {low:g} to {high:g}")
        return float(value)

    return rule


def _one_of(*options: str) -> Rule:
    def rule(value: Any) -> str:
        if value not in options:
            raise _Expected(f"one of {', '.join(options)}")
        return value

    return rule


def _several(each: Rule) -> Rule:
    def rule(value: Any) -> list[Any]:
        if not isinstance(value, list | tuple):
            whole = isinstance(value, Path) or (each is _path and os.path.exists(str(value)))
            value = [value] if whole else [part.strip(" '\"") for part in str(value).strip("[]").split(",")]
        items = [each(item) for item in value]
        if not items or len(set(items)) < len(items):
            raise _Expected("one or more different values, separated by commas")
        return items

    return rule


def _optional(rule: Rule) -> Rule:
    return lambda value: None if str(value) in ("None", "null") else rule(value)


def _or_auto(rule: Rule) -> Rule:
    return lambda value: "auto" if str(value) == "auto" else rule(value)


def _path(value: Any) -> Path:
    if not isinstance(value, str | Path | int) or isinstance(value, bool) or value == "":
        raise _Expected("one path (start it with ./ if it has a comma)")
    return Path(os.path.expanduser(str(value))).absolute()


def _checkpoints(value: Any) -> Path | list[Path] | str:
    if str(value) == SHIPPED and not os.path.exists(SHIPPED):
        return SHIPPED
    paths = _several(_path)(value)
    return paths[0] if len(paths) == 1 else paths


def _folds(value: Any) -> int | str:
    return _whole(2, 100)(value) if re.fullmatch(r"[-\d.]*", str(value)) else str(value)


def _pretrained(value: Any) -> bool | Path:
    try:
        return _flag(value)
    except _Expected:
        if not _path(value).is_dir():
            raise _Expected("true, false or a folder of weights that exists") from None
        return _path(value)


def _device(value: Any) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", str(value)):
        raise _Expected("auto, cpu, mps, cuda or cuda:N")
    return str(value)


def _class_map(value: Any) -> Mapping[str, str]:
    try:
        if isinstance(value, str):
            value = json.loads(value) if value.startswith("{") else [pair.split("=") for pair in value.split(",")]
        pairs = {str(old).strip(): str(new).strip() for old, new in dict(value).items()}
    except (TypeError, ValueError):
        pairs = {}
    if not pairs or not all([*pairs, *pairs.values()]):
        raise _Expected('pairs such as "GBM=glioma,control=no_tumor"')
    return UserDict(pairs)


def _architecture(value: Any) -> str:
    if not re.fullmatch(r"[\w.-]+(\+[\w.-]+)?", str(value)):
        raise _Expected("fusion, fusion_cnn_only, swin_t, a timm model's name, or two joined by +")
    return str(value)


def _encoding(value: Any) -> str:
    try:
        return codecs.lookup(str(value)).name
    except LookupError:
        raise _Expected("the name of a text encoding, such as cp1251 or shift_jis") from None


def _text(value: Any) -> UserString:
    """MONAI's command line reads words with commas between them as a tuple."""
    return UserString(", ".join(map(str, value)) if isinstance(value, tuple) else value)


def _url(value: Any) -> UserString:
    if not re.fullmatch(r"(https?|file)://\S+", str(value)):
        raise _Expected("the address of a folder, starting with https://")
    return UserString(value)


_SEED = _whole(0, 2**32 - 1)
_PATHS = "dataset_dir output_dir cache_dir reference_dir test_dir overlay metrics reference atlas"
_FLAGS = "resume scans_only half_precision compile shift show_images"
_FLAGS += " trust_code balance_classes use_masks head_only"

RULES: dict[str, Rule] = {
    **dict.fromkeys(_PATHS.split(), _optional(_path)),
    **dict.fromkeys(_FLAGS.split(), _flag),
    **dict.fromkeys(["split", "reference_split", "test_split"], _one_of("auto", "train", "validation", "test", "all")),
    **dict.fromkeys(["mirror_average", "temperature_scaling"], _or_auto(_flag)),
    **dict.fromkeys(["predictions", "masks"], _optional(_several(_path))),
    "mask_labels": _optional(_several(_whole(1, 65_535))),
    "class_map": _optional(_class_map),
    "architecture": _architecture,
    "architectures": _several(_architecture),
    "pretrained": _pretrained,
    "image_size": _whole(64, 1024, step=16),
    "epochs": _whole(1, 100_000),
    "batch_size": _whole(1, 65_536),
    "learning_rate": _number(1e-12, 1e6),
    "weight_decay": _number(0, 10),
    "seed": _SEED,
    "seeds": _several(_SEED),
    "split_seed": _SEED,
    "split_by": _one_of("patient", "image"),
    "validation_fraction": _number(0.001, 0.5),
    "test_fraction": _number(0, 0.5),
    "select_by": _one_of("accuracy", "nll", "last"),
    "target_error": _or_auto(_optional(_number(0, 1))),
    "note": _text,
    "series": _text,
    "by": _optional(_text),
    "coverage": _optional(_number(0.5, 0.999)),
    "checkpoint": _optional(_checkpoints),
    "folds": _optional(_folds),
    "encoding": _optional(_encoding),
    "frame": _optional(_whole(0, 100_000)),
    "absent_class": _text,
    "patience": _whole(0, 100_000),
    "num_workers": _whole(0, 256),
    "val_interval": _whole(1, 100_000),
    "runtime": _one_of("auto", "torch", "openvino"),
    "weights_url": _optional(_url),
    "device": _device,
    "precision": _one_of("auto", "float32", "bfloat16"),
}
