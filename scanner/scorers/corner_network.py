"""A small convolutional network that finds signatures, logos and footers in an image's corners."""

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from scanner.scorers.heads import WEIGHTS_DIRECTORY

WEIGHTS_PATH = WEIGHTS_DIRECTORY / "corners.safetensors"
# The output channels and the stride of each 3×3 convolution.
LAYERS = ((16, 2), (32, 2), (48, 2), (64, 2), (64, 1))
GPU_BATCH_SIZE = 256  # bounds the activations to about 160 MB
CELL_SIZE = 16  # the product of the strides
POOLED_CELL_COUNT = 5


class CornerNetwork(nn.Module):
    """Maps uint8 corners of shape (N, H, W, 3) to one watermark logit per cell, (N, H/16, W/16).

    Args:
        has_batch_norm: True for training. The stored weights have it folded into the convolutions.
    """

    def __init__(self, *, has_batch_norm: bool = False) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        input_width = 3
        for width, stride in LAYERS:
            layers += [
                nn.Conv2d(input_width, width, 3, stride, padding=1, bias=not has_batch_norm),
                nn.BatchNorm2d(width) if has_batch_norm else nn.Identity(),
                nn.ReLU(inplace=True),
            ]
            input_width = width
        self.layers = nn.Sequential(*layers, nn.Conv2d(input_width, 1, 1))
        self.to(memory_format=torch.channels_last)

    def forward(self, corners_NHWC: Tensor) -> Tensor:
        logits_N1HW: Tensor = self.layers((corners_NHWC / 127.5).sub_(1).permute(0, 3, 1, 2))
        return logits_N1HW[:, 0]

    def compute_log_odds(self, corners_NHWC: Tensor) -> Tensor:
        """Return each image's log odds of a watermark, as float64."""
        # On a CPU, the choice of a convolution kernel depends on the batch size.
        batches = corners_NHWC.split(1 if corners_NHWC.is_cpu else GPU_BATCH_SIZE)
        return pool_logits(torch.cat([*map(self, batches)]), POOLED_CELL_COUNT).double()


def pool_logits(logits_NHW: Tensor, cell_count: int) -> Tensor:
    """Return the mean of each image's `cell_count` highest cells."""
    return logits_NHW.flatten(1).topk(cell_count).values.mean(1)


def load_corner_network(device: torch.device) -> CornerNetwork:
    """Return the network with the package's weights."""
    network = CornerNetwork()
    network.load_state_dict(load_file(WEIGHTS_PATH))
    return network.to(device).requires_grad_(False)
