"""The Ignite metrics, inferers and handlers that the configs name."""

from calfuse.handlers.best import StopEarly
from calfuse.handlers.checkpointer import Checkpointer
from calfuse.handlers.context import CacheContext
from calfuse.handlers.guard import StopIfNotFinite
from calfuse.handlers.inferers import AutocastInferer, FeatureInferer
from calfuse.handlers.metrics import Accuracy, BrierScore, ExpectedCalibrationError, MacroF1, NegativeLogLikelihood
from calfuse.handlers.passes import PassProgress
from calfuse.handlers.progress import EpochLog, Progress
from calfuse.handlers.recorder import Recorder
from calfuse.handlers.schedule import warmup_cosine
from calfuse.handlers.seeding import SeedEpochs
from calfuse.handlers.statistics import NetworkStatistics
from calfuse.handlers.tensorboard import TensorBoardFigures, TensorBoardSteps, summary_writer

__all__ = [
    "Accuracy",
    "AutocastInferer",
    "BrierScore",
    "CacheContext",
    "Checkpointer",
    "EpochLog",
    "ExpectedCalibrationError",
    "FeatureInferer",
    "MacroF1",
    "NegativeLogLikelihood",
    "NetworkStatistics",
    "PassProgress",
    "Progress",
    "Recorder",
    "SeedEpochs",
    "StopEarly",
    "StopIfNotFinite",
    "TensorBoardFigures",
    "TensorBoardSteps",
    "summary_writer",
    "warmup_cosine",
]
