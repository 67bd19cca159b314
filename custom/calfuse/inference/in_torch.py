"""A model run by PyTorch: on a GPU, while training, or with a user's own parts."""

import threading
from collections.abc import Callable

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from calfuse.inference.model import Model
from calfuse.inference.network import Outputs
from calfuse.networks.gradcam import grad_cam
from calfuse.transforms.pipeline import Step, split_preprocessing
from calfuse.transforms.steps import normalise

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
        self.model, self.facts, self.precision = model, model.facts(), precision
        self.device, self.run, self.turn = model.description.device, run or model.outputs, threading.Lock()
        self.pipeline, self.last_steps = model.pipeline(), None
        if preprocessing:
            self.pipeline, self.last_steps = split_preprocessing(preprocessing, self.pipeline.size)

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


def joined_tensors(batches: list[Tensors]) -> Tensors:
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
