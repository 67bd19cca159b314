"""The Ignite metrics, inferers and handlers that the configs name.

Each is imported when it is first asked for, so that `predict` loads none of training's.
"""

import importlib
from typing import Any

_MODULES = {
    "best": ["StopEarly"],
    "checkpointer": ["Checkpointer"],
    "context": ["CacheContext"],
    "guard": ["StopIfNotFinite"],
    "inferers": ["AutocastInferer", "FeatureInferer"],
    "metrics": ["Accuracy", "BrierScore", "ExpectedCalibrationError", "MacroF1", "NegativeLogLikelihood"],
    "passes": ["PassProgress"],
    "progress": ["EpochLog", "Progress"],
    "recorder": ["Recorder"],
    "schedule": ["warmup_cosine"],
    "seeding": ["SeedEpochs"],
    "statistics": ["NetworkStatistics"],
    "tensorboard": ["TensorBoardFigures", "summary_writer"],
}
__all__ = [name for names in _MODULES.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
