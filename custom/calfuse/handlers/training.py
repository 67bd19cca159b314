"""What steers a training run: its seeds, its schedule, its cache, and the check that it stays finite."""

import math
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from ignite.engine import Engine, Events
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from calfuse import processes
from calfuse.errors import CalfuseError
from calfuse.networks.context import TOKENS, cache_tokens

# Reading a value makes the host wait for a GPU, so there it is read only this often.
GPU_STEPS_UNREAD = 50


class StopIfNotFinite:
    """Ignite's `TerminateOnNan` would end the run as a success, and never looks at the weights."""

    def attach(self, engine: Any) -> None:
        every = 1 if engine.state.device.type == "cpu" else GPU_STEPS_UNREAD
        self.finite = torch.ones((), dtype=torch.bool, device=engine.state.device)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._note_loss)
        if processes.count() == 1:  # A process that stopped alone would leave the others waiting.
            engine.add_event_handler(Events.ITERATION_COMPLETED(every=every), lambda: self._stop(engine, self.finite))
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._check_weights)

    def _note_loss(self, engine: Any) -> None:
        self.finite &= engine.state.output["loss"].isfinite()

    def _check_weights(self, engine: Any) -> None:
        weights = torch.stack([tensor.isfinite().all() for tensor in engine.network.state_dict().values()])
        self._stop(engine, all(processes.gather(bool(self.finite & weights.all()))))

    def _stop(self, engine: Engine, finite: object) -> None:
        if not finite:
            raise CalfuseError(
                f"The loss or the weights stopped being finite in epoch {engine.state.epoch}, so that epoch was not "
                "saved. Try a lower learning_rate, or --precision float32."
            )


class SeedEpochs:
    """Reseed at each epoch's first step, so that a resumed run draws what an unbroken one would."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self._seed_loader)
        # By now the data loader has drawn its own seed, which it does at a different moment after a resume.
        first_step = Events.ITERATION_STARTED(event_filter=lambda e, step: (step - 1) % e.state.epoch_length == 0)
        engine.add_event_handler(first_step, lambda: torch.manual_seed(self._seed_of(engine)))

    def _seed_of(self, engine: Engine) -> int:
        return int(np.random.SeedSequence([self.seed, engine.state.epoch, processes.rank()]).generate_state(1)[0])

    def _seed_loader(self, engine: Any) -> None:
        loader = engine.state.dataloader
        if hasattr(getattr(loader, "dataset", None), "seed"):
            loader.dataset.seed.fill_(self._seed_of(engine))
        if getattr(loader, "num_workers", 0):
            # Workers fetch ahead, and Ignite starts them before the sampler has learnt the epoch.
            torch.manual_seed(self._seed_of(engine))
            engine.set_data(loader)


class NetworkStatistics:
    """Record the learning rate and each scale's alpha and beta, and give all processes one set of batch statistics."""

    def __init__(self, network: nn.Module) -> None:
        self.network = network

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._record)

    def _record(self, engine: Any) -> None:
        engine.state.metrics["learning_rate"] = engine.optimizer.param_groups[0]["lr"]
        for name, parameter in self.network.named_parameters():
            *_, scale, kind = ["", *name.split(".")]
            if kind in ("alpha", "beta", "gamma") and parameter.numel() == 1:
                engine.state.metrics[f"{kind}/scale_{int(scale) + 1 if scale.isdigit() else 1}"] = parameter.item()
        if processes.count() > 1:
            # Otherwise each process would validate its share with a model that is not the one saved.
            for buffer in self.network.buffers():
                shared = buffer.contiguous()
                dist.broadcast(shared, 0)
                buffer.copy_(shared)


class CacheContext:
    """While the trainer runs, each frozen context in `network` computes a slice's tokens once.

    They stay in `cache_dir` for later runs. Without one they lie in the run folder until training ends.
    """

    def __init__(self, network: nn.Module, run_folder: Path, cache_dir: Path | None = None) -> None:
        self.network, self.run_folder, self.cache_dir = network, run_folder, cache_dir

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, lambda: cache_tokens(self.network, self.cache_dir or self.run_folder))
        engine.add_event_handler(Events.COMPLETED, self._finish)

    def _finish(self) -> None:
        cache_tokens(self.network, None)
        processes.gather(None)
        if self.cache_dir is None and processes.is_main():
            shutil.rmtree(self.run_folder / TOKENS, ignore_errors=True)


def warmup_cosine(optimizer: Optimizer, steps: int, warmup: float) -> LambdaLR:
    """`warmup` is the share of `steps` spent rising.

    MONAI's and PyTorch's schedules store their length, so a run extended to more epochs would step past their end.
    """
    rising = math.ceil(warmup * steps)

    def factor(step: int) -> float:
        if step < rising:
            return (step + 1) / rising
        return (1 + math.cos(math.pi * (step - rising) / max(1, steps - rising))) / 2

    return LambdaLR(optimizer, factor)
