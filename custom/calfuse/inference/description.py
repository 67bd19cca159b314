"""What a checkpoint says about itself."""

import functools
import hashlib
import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from calfuse import legacy
from calfuse.errors import CalfuseError
from calfuse.scans.catalog.classes import absent_among
from calfuse.scans.preprocessing.pipeline import papers_steps
from calfuse.scans.sequences import NOT_SCANS, base_sequence

FORMAT_VERSION = 6
_STORED_AS = {"sequences": "kinds", "other_sequences": "other_kinds"}
_MEASURED = "type_temperature type_doubt type_defer_below change_margin fitted_on temperature class_shifts".split()
PREPROCESSING = "8-bit grey, bilinear resize to a square, 0..1, three channels, ImageNet mean and deviation"


@dataclass(frozen=True)
class Description:
    """It holds no path, patient number or thumbnail, so a checkpoint can be shared.

    `network` and `transforms` are MONAI configs with every reference filled in. Left empty, they mean the named
    architecture after the paper's preprocessing. `preprocessing` says the latter in words.
    """

    architecture: str
    classes: list[str]
    image_size: int
    preprocessing: str = PREPROCESSING
    mirror_average: bool = False
    temperature: float = 1.0
    # What validation called for, whether or not `temperature` applies it. Ensembles use it.
    fitted_temperature: float = 1.0
    # None where no threshold was fitted.
    defer_below: float | None = None
    unfamiliar_above: float | None = None
    epoch: int = 0
    note: str = ""
    # Ties the checkpoint to its run's fingerprints.
    split_digest: str = ""
    recipe: dict[str, Any] = field(default_factory=dict)
    # Slices by split and class.
    counts: dict[str, dict[str, int]] = field(default_factory=dict)
    # How many of them are files of the public sets, whose licences ask for credit.
    public_slices: int = 0
    validation: dict[str, float] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION
    network: dict[str, Any] = field(default_factory=dict)
    transforms: list[dict[str, Any]] = field(default_factory=list)
    # Added to the logits after the temperature, where a site's classes are more or less common than in training.
    class_shifts: list[float] = field(default_factory=list)
    # The sequences in which training showed it tumors. Any other known sequence is unfamiliar. None: not recorded.
    sequences: list[str] | None = None
    # The sequences that its recogniser tells from those by their features.
    other_sequences: list[str] = field(default_factory=list)
    # For prediction sets: one score for each calibration patient, under "" and by class.
    set_scores: dict[str, list[float]] = field(default_factory=dict)
    # For each earlier model that this one was fine-tuned or calibrated from, its own `unfamiliar_above`.
    earlier_limits: list[float | None] = field(default_factory=list)
    # The numbers of the rules for a whole scan and for a lone slice. One that is left out has its default.
    rule: dict[str, Any] = field(default_factory=dict)
    slice_rule: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        named = {"architecture": self.architecture, "num_classes": len(self.classes), "image_size": self.image_size}
        network = self.network or {"_target_": "calfuse.networks.build_network", **named, "pretrained": False}
        object.__setattr__(self, "network", network)
        object.__setattr__(self, "transforms", self.transforms or papers_steps(self.image_size))
        if self.transforms != papers_steps(self.image_size):
            steps = ", ".join(str(step.get("_target_")).rpartition(".")[2] for step in self.transforms)
            object.__setattr__(self, "preprocessing", f"grey, {steps}, three channels, ImageNet mean and deviation")

    @functools.cached_property
    def absent(self) -> str:
        """The class that means there is nothing to find. The model need not have it."""
        return absent_among(self.classes, self.recipe.get("absent_class", "no_tumor"))

    @property
    def types(self) -> list[str]:
        """The other classes."""
        return [name for name in self.classes if name != self.absent]

    def rule_for_new_weights(self) -> dict[str, Any]:
        """Without what was measured of this network and says nothing of another."""
        return {name: value for name, value in self.rule.items() if name not in _MEASURED}

    def is_foreign_sequence(self, sequence: str) -> bool:
        if self.sequences is None or not sequence or base_sequence(sequence) in self.sequences:
            return False
        return bool(self.sequences) or sequence in NOT_SCANS

    def identity(self) -> str:
        """Of the run and the epoch. It does not change when the rule is fitted again."""
        return hashlib.sha256(repr((self.split_digest, self.epoch, self.validation)).encode()).hexdigest()[:16]

    def to_json(self) -> bytes:
        return json.dumps({_STORED_AS.get(name, name): value for name, value in asdict(self).items()}).encode()

    @classmethod
    @functools.lru_cache(8)  # A model asks for its own with every slice.
    def from_json(cls, data: bytes) -> "Description":
        stored = json.loads(data)
        check_format(stored["format_version"])
        stored = legacy.description(stored)
        stored |= {name: stored[key] for name, key in _STORED_AS.items() if key in stored}
        stored["format_version"] = FORMAT_VERSION
        return cls(**{part.name: stored[part.name] for part in fields(cls) if part.name in stored})


def check_format(version: int) -> None:
    if version > FORMAT_VERSION:
        raise CalfuseError(f"it has format {version}, and this calfuse reads up to {FORMAT_VERSION}; upgrade calfuse")
