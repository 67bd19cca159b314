"""What a checkpoint says about itself."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from torch import Tensor

from calfuse.errors import CalfuseError

FORMAT_VERSION = 1
PREPROCESSING = "8-bit grey, bilinear resize to a square, 0..1, three channels, ImageNet mean and deviation"


@dataclass(frozen=True)
class Description:
    """It holds no path, patient number or thumbnail, so a checkpoint can be shared."""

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

    def flags(self, confidence: Tensor, distance: Tensor) -> dict[str, Tensor]:
        """`defer` and `unfamiliar`, as far as their thresholds were fitted."""
        flags = {}
        if self.defer_below is not None:
            # The threshold is one validation slice's own confidence, which rounding must not push under it.
            flags["defer"] = confidence < self.defer_below - 1e-6
        if self.unfamiliar_above is not None:
            flags["unfamiliar"] = distance > self.unfamiliar_above
        return flags

    def identity(self) -> str:
        """Ties a `metrics.json` to the checkpoint that it measured."""
        return hashlib.sha256(repr((self.split_digest, self.epoch, self.validation)).encode()).hexdigest()[:16]

    def to_json(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def from_json(cls, data: bytes) -> "Description":
        stored = json.loads(data)
        check_format(stored["format_version"])
        return cls(**{part.name: stored[part.name] for part in fields(cls) if part.name in stored})


def check_format(version: int) -> None:
    if version > FORMAT_VERSION:
        raise CalfuseError(f"it has format {version}, and this calfuse reads up to {FORMAT_VERSION}; upgrade calfuse")
