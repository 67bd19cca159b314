"""Working as one of several processes under torchrun."""

import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def _group() -> Any:
    """`torch.distributed`, if this process has joined others. One that never imported it has not."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_initialized() else None


def rank() -> int:
    return dist.get_rank() if (dist := _group()) else 0


def count() -> int:
    return dist.get_world_size() if (dist := _group()) else 1


def is_main() -> bool:
    """Whether this is the one process that writes files and prints."""
    return rank() == 0


def gather(value: T) -> list[T]:
    """Every process's value, by rank. All processes wait here for the slowest."""
    values = [value] * count()
    if count() > 1:
        _group().all_gather_object(values, value)
    return values


def first_on_each_machine(fetch: Callable[[], T]) -> T:
    """Let one process on each machine fill a cache, and the others then read it."""
    first = int(os.environ.get("LOCAL_RANK", 0)) == 0
    fetched = [fetch()] if first else []
    gather(None)
    return fetched[0] if first else fetch()


def parallel(network: Any) -> Any:
    """The network itself in a lone process, or else one that averages gradients with the others."""
    if count() == 1:
        return network
    from torch.nn.parallel import DistributedDataParallel

    # timm cuts some backbones off after the last map that is wanted, and leaves the rest's later layers unused.
    unused = any(type(part).__name__.endswith(("Features", "FeatureGetterNet")) for part in network.modules())
    return DistributedDataParallel(network, gradient_as_bucket_view=True, find_unused_parameters=unused)


def finish() -> None:
    if dist := _group():
        # gloo's threads must let go of the last exchange's tensors before Python exits, or the process aborts.
        dist.barrier()
        dist.destroy_process_group()


def cores() -> int:
    """How many this process may use, within a container's quota. As for PyTorch, OMP_NUM_THREADS lowers that."""
    import joblib  # It imports NumPy, which `calfuse --help` does not need.

    allowed, asked = joblib.cpu_count(), os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(allowed, int(asked))) if asked.isdigit() else allowed


def bar_options(delayed: bool = True) -> dict[str, Any]:
    """For tqdm. A terminal gets a bar, and a log file a line every half minute. Short work gets none if `delayed`."""
    seconds = 0.5 if sys.stderr.isatty() else 30
    return {"disable": not is_main(), "mininterval": seconds, "maxinterval": 60, "delay": seconds * delayed}
