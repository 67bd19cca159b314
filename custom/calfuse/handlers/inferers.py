"""Inferers that run in the chosen precision and return float32."""

from typing import Any

from monai.inferers import Inferer
from torch import Tensor

from calfuse.inference.in_torch import Tensors, autocast


class AutocastInferer(Inferer):
    """bfloat16 needs no loss scaling, which the engines' own `amp` would add, with a wait for the GPU each step."""

    def __init__(self, precision: str = "float32") -> None:
        self.precision = precision

    def __call__(self, inputs: Tensor, network: Any, *args: Any, **kwargs: Any) -> Any:
        with autocast(inputs.device, self.precision):
            result = network(inputs)
        return result.float() if isinstance(result, Tensor) else result


class FeatureInferer(AutocastInferer):
    """Gives a `Model`'s logits, and keeps the latest batch's `outputs`, maps and features too."""

    outputs: Tensors

    def __call__(self, inputs: Tensor, network: Any, *args: Any, **kwargs: Any) -> Tensor:
        # An idle process's empty batch has no size to run on, and still needs outputs of the right widths.
        images = inputs if len(inputs) else inputs.new_zeros(1, 3, *[network.describe().image_size] * 2)
        with autocast(inputs.device, self.precision):
            outputs = network.outputs(images)
        self.outputs = {name: values[: len(inputs)] for name, values in outputs.items()}
        return self.outputs["logits"]
