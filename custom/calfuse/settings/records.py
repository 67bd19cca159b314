"""Each command's settings with their types. Its config gives their defaults, and says what each means."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from calfuse.settings.chosen import Chosen

Checkpoints = Path | list[Path] | str | None


@dataclass(frozen=True)
class _Reading(Chosen):
    dataset_dir: Path | None
    encoding: str | None


@dataclass(frozen=True)
class _Labelled(_Reading):
    split: str
    class_map: Mapping[str, str] | None


@dataclass(frozen=True)
class _Running(Chosen):
    checkpoint: Checkpoints
    trust_code: bool
    device: torch.device
    series: str


@dataclass(frozen=True)
class Judging(_Running, _Reading):
    coverage: float | None
    by: str | None
    show_images: bool
    batch_size: int
    precision: str
    runtime: str
    atlas: Path | None


@dataclass(frozen=True)
class Predicting(Judging):
    frame: int | None
    resume: bool


@dataclass(frozen=True)
class Evaluating(Judging, _Labelled):
    mask_labels: list[int] | None
    reference_dir: Path | None
    reference_split: str
    shift: bool
    cache_dir: Path | None


@dataclass(frozen=True)
class Calibrating(_Running, _Labelled):
    mask_labels: list[int] | None
    target_error: float | None
    scans_only: bool
    cache_dir: Path | None


@dataclass(frozen=True)
class Training(_Running, _Labelled):
    """Less those that only the config's wiring reads."""

    mask_labels: list[int] | None
    resume: bool
    head_only: bool
    folds: int | str | None
    architecture: str
    pretrained: bool | Path
    image_size: int
    epochs: int
    val_interval: int
    absent_class: str
    use_masks: bool
    split_seed: int
    split_by: str
    validation_fraction: float
    test_fraction: float
    mirror_average: bool
    half_precision: bool
    note: str
    cache_dir: Path | None


@dataclass(frozen=True)
class Auditing(_Labelled):
    reference_dir: Path | None
    reference_split: str
    show_images: bool


@dataclass(frozen=True)
class Comparing(Chosen):
    test_dir: Path | None
    test_split: str
    architectures: list[str]
    seeds: list[int]
    overlay: Path | None
    shift: bool
    show_images: bool


@dataclass(frozen=True)
class Reporting(Chosen):
    predictions: list[Path] | None
    masks: list[Path] | None
    reference: Path | None
    mask_labels: list[int] | None
    split: str
    class_map: Mapping[str, str] | None
    encoding: str | None
    by: str | None
    show_images: bool
    note: str


@dataclass(frozen=True)
class Packaging(Chosen):
    checkpoint: Checkpoints
    trust_code: bool
    metrics: Path | None
    weights_url: str | None


RECORDS: dict[str, type[Chosen]] = {
    "train": Training,
    "evaluate": Evaluating,
    "predict": Predicting,
    "calibrate": Calibrating,
    "audit": Auditing,
    "compare": Comparing,
    "report": Reporting,
    "package": Packaging,
}
