"""What to record, and to agree on, about the network at the end of an epoch."""

from typing import Any

import torch.distributed as dist
from ignite.engine import Engine, Events
from torch import nn

from calfuse import processes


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
