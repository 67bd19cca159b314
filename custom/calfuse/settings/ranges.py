"""The values that a setting may have. Each range takes a value as typed, parsed or already converted."""

import codecs
import json
import os
import re
from collections import UserDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from calfuse.locations import is_shipped

_TRUTH = dict.fromkeys(["true", "yes", "1"], True) | dict.fromkeys(["false", "no", "0"], False)


@dataclass(frozen=True)
class Range:
    """`parse` raises a ValueError or a LookupError for anything but what is `expected`. The help has it if `shown`."""

    expected: str
    parse: Callable[[Any], Any]
    shown: bool = False
    several: bool = False
    # Whether its flag may stand with no value, which means true.
    bare: bool = False
    # Whether it is text, even where MONAI would see an expression or a reference.
    literal: bool = False

    def besides(self, words: Mapping[str, Any]) -> "Range":
        return replace(self, parse=lambda value: words[str(value)] if str(value) in words else self.parse(value))

    @property
    def optional(self) -> "Range":
        return self.besides({"None": None, "null": None})

    @property
    def or_auto(self) -> "Range":
        return self.besides({"auto": "auto"})


def matching(pattern: str, expected: str, shown: bool = False) -> Range:
    return Range(expected, lambda value: _checked(str(value), re.fullmatch(pattern, str(value))), shown)


def one_of(*options: str) -> Range:
    return matching("|".join(options), f"one of {', '.join(options)}", shown=True)


def whole(low: int, high: int, step: int = 1) -> Range:
    expected = f"{'a whole number' if step == 1 else f'a multiple of {step}'} from {low} to {high}"
    return Range(expected, lambda value: _checked(int(str(value)), int(str(value)) in range(low, high + 1, step)), True)


def number(low: float, high: float) -> Range:
    expected = f"a number from {low:g} to {high:g}"
    return Range(expected, lambda value: _checked(float(str(value)), low <= float(str(value)) <= high), True)


def several(each: Range) -> Range:
    def parse(value: Any) -> list[Any]:
        if not isinstance(value, list | tuple):
            is_one = isinstance(value, Path) or (each is PATH and os.path.exists(str(value)))
            value = [value] if is_one else [part.strip(" '\"") for part in str(value).strip("[]").split(",")]
        items = [each.parse(item) for item in value]
        return _checked(items, 0 < len(items) == len(set(items)))

    expected = f"one or more different values, separated by commas, each {each.expected}"
    return Range(expected, parse, several=each is PATH)


def _checked(value: Any, valid: object) -> Any:
    if not valid:
        raise ValueError(value)
    return value


def _path(value: Any) -> Path:
    _checked(value, isinstance(value, str | Path | int) and not isinstance(value, bool) and value != "")
    return Path(os.path.expanduser(str(value))).absolute()


def _checkpoints(value: Any) -> Path | list[Path] | str:
    if is_shipped(value):
        return str(value)
    paths = several(PATH).parse(value)
    return paths[0] if len(paths) == 1 else paths


def _pretrained(value: Any) -> bool | Path:
    return FLAG.parse(value) if str(value).lower() in _TRUTH else _checked(_path(value), _path(value).is_dir())


def _folds(value: Any) -> int | str:
    return whole(2, 100).parse(value) if re.fullmatch(r"[-\d.]*", str(value)) else str(value)


def _class_map(value: Any) -> Mapping[str, str]:
    if isinstance(value, str):
        value = json.loads(value) if value.startswith("{") else [pair.split("=") for pair in value.split(",")]
    pairs = {str(old).strip(): str(new).strip() for old, new in dict(value).items()}
    return _checked(UserDict(pairs), pairs and all([*pairs, *pairs.values()]))


def _named_paths(value: Any) -> Mapping[str, Path]:
    """NAME=PATH, or a path alone, which its last part names."""
    if not isinstance(value, Mapping | list | tuple):
        value = [value] if os.path.exists(str(value)) else str(value).split(",")
    if not isinstance(value, Mapping):
        pairs = [re.fullmatch(r"(?:([\w.-]+)=)?(.+)", str(item).strip()) for item in value]
        value = {pair[1] or Path(pair[2]).stem: pair[2] for pair in pairs if pair}
        _checked(value, len(value) == len(pairs))
    named = {str(name): _path(path) for name, path in value.items()}
    return _checked(UserDict(named), named and all(re.fullmatch(r"\w[\w. -]*", name) for name in named))


NAMED_PATHS = Range("one or more NAME=PATH, each with its own name", _named_paths, several=True).optional
FLAG = Range("true or false", lambda value: _TRUTH[str(value).lower()], bare=True)
PATH = Range("one path (start it with ./ if it has a comma)", _path)
# MONAI's command line reads words with commas between them as a tuple.
TEXT = Range("text", lambda value: ", ".join(map(str, value)) if isinstance(value, tuple) else str(value))
PROSE = replace(TEXT, literal=True)
CHECKPOINTS = Range("one or more different paths", _checkpoints, several=True).optional
PRETRAINED = Range("true, false or a folder of weights that exists", _pretrained)
FOLDS = Range("a whole number from 2 to 100, or a column's name", _folds).optional
CLASS_MAP = Range('pairs such as "GBM=glioma,control=no_tumor"', _class_map).optional
ENCODING = Range(
    "the name of a text encoding, such as cp1251 or shift_jis", lambda value: codecs.lookup(str(value)).name
)
ARCHITECTURE = matching(
    r"[\w.-]+(\+[\w.-]+)?", "fusion, fusion_cnn_only, swin_t, a timm model's name, or two joined by +"
)
MASKS = replace(PATH, bare=True).besides({"True": True, "true": True, "False": None, "false": None}).optional
MASK_LABELS = replace(
    several(whole(1, 65_535)).besides({name: name for name in ("core", "whole", "enhancing")}),
    expected="core, whole, enhancing, or values such as 1,4",
).optional
SEED = whole(0, 2**32 - 1)
SPLIT = one_of("auto", "train", "validation", "test", "all")
PRECISION = one_of("auto", "float32", "bfloat16")
