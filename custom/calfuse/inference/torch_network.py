"""A model run by PyTorch: on a GPU, while training, or with a user's own parts."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from monai.data import MetaTensor
from torch import Tensor, nn

from calfuse.inference.model import Model, pipeline_of
from calfuse.inference.predictor import Outputs
from calfuse.networks.context import cache_tokens
from calfuse.networks.folding import for_prediction
from calfuse.transforms.pipeline import Step, normalise, split_preprocessing

# A `Network`'s outputs, as tensors.
Tensors = dict[str, Tensor]


class TorchNetwork:
    """A config may give its own `preprocessing`, from a file to the network's input, and a `run` for `outputs`."""

    def __init__(
        self,
        model: Model,
        precision: str = "float32",
        preprocessing: Step | None = None,
        run: Callable[[Tensor], Tensors] | None = None,
    ) -> None:
        self.model, self.info, self.precision = model, model.facts(), precision
        self.device, self.run, self.turn = model.description.device, run or model.outputs, threading.Lock()
        self.pipeline, self.last_steps = pipeline_of(model.describe().transforms, model.describe().image_size), None
        if preprocessing:
            self.pipeline, self.last_steps = split_preprocessing(preprocessing, self.pipeline.size)

    @classmethod
    def on(cls, device: torch.device, model: Model, cache_dir: Path | None = None, precision: str = "float32") -> Self:
        """With a frozen copy of the model."""
        cache_tokens(ready := for_prediction(model, device), cache_dir)
        return cls(ready, precision)

    def __call__(self, grey: np.ndarray) -> Outputs:
        return {name: values.numpy() for name, values in self.tensors(torch.from_numpy(grey)[:, None]).items()}

    @torch.no_grad()
    def tensors(self, grey: Tensor) -> Tensors:
        """For one batch (B, 1, H, W). The results are on the CPU."""
        with self.turn:
            with autocast(self.device, self.precision):
                outputs = self.run(self._images(grey))
            outputs = outputs | self.model.familiarity(outputs["features"])
        return {name: values.cpu() for name, values in outputs.items()}

    def heat(self, grey: np.ndarray, answer: int) -> np.ndarray:
        image, answers = self._images(torch.from_numpy(grey)[None, None]), torch.tensor([answer], device=self.device)
        return grad_cam(self.model.network, image, answers)[0].cpu().numpy()

    def _images(self, grey: Tensor) -> Tensor:
        if self.last_steps is None:
            return normalise(grey.to(self.device))
        images = [self.last_steps({"image": MetaTensor(one)})["image"].as_tensor() for one in grey]
        return torch.stack(images).to(self.device)


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16")


def concatenate_tensors(batches: list[Tensors]) -> Tensors:
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def grad_cam(network: Any, images: Tensor, classes: Tensor) -> Tensor:
    """Maps (B, H, W) in 0..1 of the evidence for each image's given class, against the mean of all classes.

    MONAI's `GradCAM` takes a layer's second axis for its channels, which in Swin-T's maps it is not.
    """
    named = network.last_map() if hasattr(network, "last_map") else None
    layer, channel_dim = named or (_last_spatial(network, images[:1]), 1)
    if layer is None:
        return images.new_zeros(len(images), *images.shape[2:])
    maps = []

    def keep(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        maps.append(output.detach().requires_grad_())
        return maps[-1].clone()  # The next layer may work in place.

    with layer.register_forward_hook(keep), torch.enable_grad():
        logits = network(images)
        (gradient,) = torch.autograd.grad((logits.gather(1, classes[:, None]) - logits.mean(1, True)).sum(), maps[-1])
    activation, gradient = maps[-1].detach().movedim(channel_dim, 1), gradient.movedim(channel_dim, 1)
    heat = (activation * gradient.mean((2, 3), keepdim=True)).sum(1, keepdim=True).relu()
    heat = F.interpolate(heat, images.shape[2:], mode="bilinear")[:, 0]
    return heat / heat.amax((1, 2), keepdim=True).clamp(min=1e-12)


@torch.no_grad()
def _last_spatial(network: nn.Module, image: Tensor) -> nn.Module | None:
    """The last convolution to run whose output is more than one pixel."""
    ran: list[nn.Module] = []
    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d):
                hooks.enter_context(
                    layer.register_forward_hook(lambda one, _, out: ran.append(one) if out.shape[-1] > 1 else None)
                )
        network(image)
    return ran[-1] if ran else None
