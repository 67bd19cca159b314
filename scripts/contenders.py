"""What benchmark.py times. Each contender sets itself up, and returns one pass over the same 512 px JPEG files."""

import contextlib
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torch.nn.functional as F
from monai import transforms
from monai.bundle import ConfigWorkflow
from monai.data import DataLoader, Dataset
from PIL import Image
from torch import Tensor, nn

from calfuse.datasets.slices import load_slices
from calfuse.inference.description import Description
from calfuse.inference.devices import start, use_full_float32
from calfuse.inference.model import Model
from calfuse.inference.predictor import Predictor
from calfuse.inference.torch_network import autocast
from calfuse.locations import CONFIGS
from calfuse.networks import FusionNet
from calfuse.runs.checkpoint import save_model
from calfuse.runs.onnx_export import add_graph
from calfuse.runs.runtime import open_network
from calfuse.scans.catalog.sources import find_unlabelled
from calfuse.scans.phantoms import CLASSES, phantom
from calfuse.scans.preprocessing.pipeline import IMAGENET_MEAN, IMAGENET_STD

SIZE, BATCH = 224, 16
Pass = Callable[[], object]
Contender = Callable[[Path, torch.device], Pass]


def write_data(folder: Path, slices: int) -> Path:
    """`slices` files in images/, and a table of them with one more, since training insists on a validation split."""
    (folder / "images").mkdir()
    rows = ["path,label,split"]
    for k in range(slices + 1):
        path, split = (f"images/{k}.jpg", "train") if k < slices else ("extra.jpg", "validation")
        Image.fromarray(phantom(CLASSES[k % 4], k, size=512)).save(folder / path)
        rows.append(f"{path},{CLASSES[k % 4]},{split}")
    (folder / "table.csv").write_text("\n".join(rows))
    return folder


class PlainBlock(nn.Module):
    def __init__(self, cnn_width: int, width: int) -> None:
        super().__init__()
        self.project = nn.Conv2d(cnn_width, width, 1)
        self.query, self.key, self.value, self.out = (nn.Conv2d(width, width, 1) for _ in range(4))
        self.alpha, self.beta = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.tensor(0.1))

    def forward(self, cnn: Tensor, swin: Tensor) -> Tensor:
        c, s = self.project(cnn), swin.permute(0, 3, 1, 2).contiguous()
        # Without contiguous(), PyTorch would quietly fall back from the fused kernel.
        maps = self.query(c), self.key(s), self.value(s)
        q, k, v = (x.flatten(2).unflatten(1, (8, -1)).transpose(2, 3).contiguous() for x in maps)
        attended = F.scaled_dot_product_attention(q, k, v).transpose(2, 3).reshape(c.shape)
        return (self.alpha * c + self.beta * self.out(attended)).mean((2, 3))


class PlainFusion(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cnn = timm.create_model("resnet50", features_only=True, out_indices=(1, 2, 3))
        self.swin = timm.create_model("swin_tiny_patch4_window7_224", features_only=True, out_indices=(0, 1, 2))
        self.blocks = nn.ModuleList(map(PlainBlock, (256, 512, 1024), (96, 192, 384)))
        self.head = nn.Sequential(nn.Linear(672, 256), nn.ReLU(), nn.Dropout(0.5), nn.Linear(256, 4))

    def forward(self, image: Tensor) -> Tensor:
        scales = zip(self.blocks, self.cnn(image), self.swin(image), strict=True)
        return self.head(torch.cat([block(cnn, swin) for block, cnn, swin in scales], 1))


def _stock_loader(folder: Path, device: torch.device, augment: bool) -> DataLoader:
    augmentations = [
        transforms.RandFlipd("image", 0.5, 1),
        transforms.RandAffined("image", None, 1, 0.26, None, (22, 22), (0.1, 0.1), padding_mode="zeros"),
        transforms.RandScaleIntensityd("image", 0.2, 1),
        transforms.RandScaleIntensityFixedMeand("image", 0.2, prob=1),
    ]
    steps = [
        transforms.LoadImaged("image", ensure_channel_first=True),
        transforms.Resized("image", (SIZE, SIZE)),
        transforms.ScaleIntensityRanged("image", 0, 255, 0, 1),
        *augmentations * augment,
        transforms.RepeatChanneld("image", 3),
        transforms.NormalizeIntensityd("image", IMAGENET_MEAN, IMAGENET_STD, channel_wise=True),  # type: ignore[arg-type]
        transforms.EnsureTyped("image", track_meta=False),
    ]
    items = [{"image": path, "label": int(path.stem) % 4} for path in (folder / "images").iterdir()]
    workers = {"num_workers": 8, "persistent_workers": True, "pin_memory": True} if device.type == "cuda" else {}
    return DataLoader(Dataset(items, transforms.Compose(steps)), batch_size=BATCH, shuffle=augment, **workers)


def _plain_network(device: torch.device, precision: str) -> nn.Module:
    """`tf32` is PyTorch's default on a GPU, which rounds the inputs of convolutions. calfuse's float32 does not."""
    if precision != "tf32":
        use_full_float32(device)
    return PlainFusion().to(device)


def plain_training(folder: Path, device: torch.device, precision: str) -> Pass:
    network, loader = _plain_network(device, precision), _stock_loader(folder, device, augment=True)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-4)

    def epoch() -> None:
        for batch in loader:
            optimizer.zero_grad()
            with autocast(device, precision):
                loss = F.cross_entropy(network(batch["image"].to(device)), batch["label"].to(device))
            loss.backward()
            optimizer.step()

    return epoch


def plain_prediction(folder: Path, device: torch.device, precision: str) -> Pass:
    network, loader = _plain_network(device, precision).eval(), _stock_loader(folder, device, augment=False)

    def predict() -> list[Tensor]:
        with torch.no_grad(), autocast(device, precision):
            return [network(batch["image"].to(device)).softmax(1) for batch in loader]

    return predict


def calfuse_training(folder: Path, device: torch.device, precision: str, attention: str = "auto") -> Pass:
    """The loader and the step of the trainer that train.yaml builds."""
    settings: dict[str, Any] = {"dataset_dir": folder / "table.csv", "output_dir": folder / f"{attention}-{precision}"}
    settings |= {"device": str(device), "precision": precision, "pretrained": False, "attention": attention}
    with contextlib.redirect_stdout(io.StringIO()):
        workflow = ConfigWorkflow(str(CONFIGS / "train.yaml"), **settings)
        workflow.initialize()
        trainer = workflow.parser.get_parsed_content("train#trainer")
    return lambda: [trainer._iteration(trainer, batch)["loss"] for batch in trainer.data_loader]


def calfuse_prediction(
    folder: Path, device: torch.device, precision: str, attention: str = "auto", runtime: str = "torch"
) -> Pass:
    """Prediction sees each file once, so reading and decoding count."""
    start(device)
    if attention == "auto":
        attention = "sampled" if device.type == "cpu" else "exact"
    network = FusionNet(len(CLASSES), False, SIZE, attention=attention)
    recipe = {"_target_": "calfuse.networks.FusionNet", "pretrained": False, "image_size": SIZE, "attention": attention}
    model = Model(network, Description("fusion", list(CLASSES), SIZE, network=recipe))
    checkpoint = folder / f"{runtime}-{attention}-{precision}" / "model.pt"
    save_model(model, checkpoint)
    if runtime == "onnx":
        add_graph(checkpoint)
    predictor = Predictor(open_network(checkpoint, device, precision, runtime))

    def predict() -> list[Tensor]:
        squares = load_slices(find_unlabelled(folder / "images"), SIZE)
        batches = (squares.grey(np.arange(start, start + BATCH)) for start in range(0, len(squares), BATCH))
        return [torch.from_numpy(predictor.outputs(list(grey[:, 0].numpy()))["probabilities"]) for grey in batches]

    return predict
