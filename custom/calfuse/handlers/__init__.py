"""The Ignite metrics, inferers and handlers that the configs name."""

from calfuse.handlers.checkpointer import Checkpointer, StopEarly
from calfuse.handlers.metrics import (
    Accuracy,
    BrierScore,
    ExpectedCalibrationError,
    MacroF1,
    NegativeLogLikelihood,
    ReliabilityDiagram,
)
from calfuse.handlers.outputs import AutocastInferer, FeatureInferer, Recorder
from calfuse.handlers.progress import EpochLog, PassProgress, Progress
from calfuse.handlers.tensorboard import TensorBoardFigures, TensorBoardSteps, Watch, summary_writer
from calfuse.handlers.training import CacheContext, NetworkStatistics, SeedEpochs, StopIfNotFinite, warmup_cosine
