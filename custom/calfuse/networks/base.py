"""What calibration and Grad-CAM need from any architecture."""

from torch import Tensor, nn


class SliceNetwork(nn.Module):
    """Maps normalised slices (B, 3, H, W) to `num_features` features, and those to logits."""

    def __init__(self, num_features: int, head: nn.Module) -> None:
        super().__init__()
        self.num_features = num_features
        self.head = head

    def embed(self, image: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, image: Tensor) -> Tensor:
        return self.head(self.embed(image))

    def last_map(self) -> tuple[nn.Module, int]:
        """The deepest layer whose output still has a spatial layout, and that output's channel dimension."""
        raise NotImplementedError
