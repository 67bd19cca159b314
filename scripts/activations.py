"""How large ResNet50's activations grow on bright slices, for two sets of ImageNet weights.

No weight is trained: only the batch norms' running statistics follow BRISC's training slices, as in any first epoch.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn

from calfuse.catalog.sources import find_labelled
from calfuse.datasets.batches import SliceDataset, collate
from calfuse.datasets.loading import load_slices
from calfuse.networks import backbones
from calfuse.transforms.steps import normalise

WEIGHTS = {"`resnet50.a1_in1k`": "resnet50.a1_in1k", "`resnet50.tv_in1k`": "resnet50"}
BATCH, BATCHES, PROBES = 16, 80, 320


@torch.no_grad()
def peaks(network: nn.Module, grey: Tensor) -> str:
    """The median and the largest of the slices' peak activations in layer 3."""
    found = torch.cat([network.eval()(normalise(part))[-1].amax((1, 2, 3)) for part in grey.split(BATCH)])
    return f"{found.median():,.0f}, {found.max():,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brisc", type=Path, required=True, help="BRISC2025's classification_task folder.")
    parser.add_argument("--image_size", type=int, default=64)
    arguments = parser.parse_args()
    entries = find_labelled(arguments.brisc, "train")
    order = torch.randperm(len(entries), generator=torch.Generator().manual_seed(0))[: BATCH * BATCHES + PROBES]
    dataset = SliceDataset(load_slices([entries[k] for k in order], arguments.image_size), [])
    grey = collate([dataset[row] for row in range(len(dataset))])["image"] / 255
    seen, probes = grey[:-PROBES], grey[-PROBES:]
    print(
        "| Weights | ImageNet's statistics | MRI's statistics | The same, slices twice as bright |\n|---|---|---|---|"
    )
    for title, name in WEIGHTS.items():
        network = backbones.stages(name, True, arguments.image_size)
        before = peaks(network, probes)
        with torch.no_grad():
            for batch in seen.split(BATCH):
                network.train()(normalise(batch))
        print(f"| {title} | {before} | {peaks(network, probes)} | {peaks(network, (2 * probes).clamp(max=1))} |")


if __name__ == "__main__":
    main()
