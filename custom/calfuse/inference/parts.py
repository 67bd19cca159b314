"""Building a network or a transform from a checkpoint's plain data, with no expression evaluated."""

import inspect
import pydoc
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from monai.bundle import ComponentLocator
from monai.transforms import Transform
from torch import nn

from calfuse.errors import CalfuseError

# MONAI's transforms that read or write files are left out.
_MONAIS_TRANSFORMS = ("compose", "croppad", "intensity", "spatial", "utility")
_CLASSES_FROM = (
    *("calfuse.networks.", "calfuse.transforms.", "monai.networks.", "timm.models."),
    *(f"monai.transforms.{name}" for name in _MONAIS_TRANSFORMS),
)
_FUNCTIONS = ("calfuse.networks.build_network", "calfuse.networks.build_locator", "timm.create_model")
# With these, an allowed part would open a file or download one.
_FETCHING = ("pretrained", "checkpoint", "download", "cache_dir", "url")
_LOCATOR = ComponentLocator()


def build(config: Any) -> Any:
    if isinstance(config, list):
        return [build(item) for item in config]
    if not isinstance(config, dict):
        return config
    arguments = {name: build(value) for name, value in config.items() if not name.startswith("_")}
    if "_target_" not in config:
        return arguments
    part: Any = pydoc.locate(_full_name(config["_target_"]))
    if part is None:
        raise CalfuseError(f"{config['_target_']} cannot be imported. Install it, or add its folder to PYTHONPATH")
    return partial(part, **arguments) if config.get("_mode_") == "callable" else part(**arguments)


def untrusted_targets(config: Any) -> list[str]:
    """The targets that are not on the allow-list. None of them is imported to tell."""
    return [part["_target_"] for part in _parts(config) if not _allowed(part)]


def refuse_untrusted(config: Any) -> None:
    if names := untrusted_targets(config):
        raise CalfuseError(
            f"it would run {str(names[0])[:80]}, which is not a plain network or transform of calfuse, MONAI or timm. "
            "If you trust whoever made it, pass --trust_code true"
        )


def _parts(config: Any) -> Iterator[dict[str, Any]]:
    if isinstance(config, dict) and "_target_" in config:
        yield config
    for item in config.values() if isinstance(config, dict) else config if isinstance(config, list) else ():
        yield from _parts(item)


def _allowed(part: dict[str, Any]) -> bool:
    name = _full_name(part["_target_"])
    if any(value and any(word in key for word in _FETCHING) for key, value in part.items()):
        return False
    # Fine-tuning hands these to MONAI's parser, which would evaluate them.
    if re.search(r"""['"][$@%]""", repr(part)) or part.get("_mode_") not in (None, "callable"):
        return False
    if name in _FUNCTIONS:
        return not any(":" in str(part.get(key)) for key in ("model_name", "architecture"))  # As in hf-hub:NAME.
    if not name.startswith((*_CLASSES_FROM, "monai.transforms.")):
        return False
    found = pydoc.locate(name)  # A module's own imports are reachable through it, so the name alone proves nothing.
    is_part = inspect.isclass(found) and issubclass(found, nn.Module | Transform)
    return is_part and found.__module__.startswith(_CLASSES_FROM)


def _full_name(target: str) -> str:
    """MONAI lets a config name its classes without their module."""
    module = None if "." in target else _LOCATOR.get_component_module_name(target)
    return f"{module[0] if isinstance(module, list) else module}.{target}" if module else target
