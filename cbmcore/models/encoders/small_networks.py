"""Built-in backbones, trained from scratch. Each maker takes the image side or the vector length."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from cbmcore.config.errors import UserError

Maker = Callable[[int], tuple[nn.Module, int]]


def _identity(length: int) -> tuple[nn.Module, int]:
    return nn.Identity(), length


def _mlp(length: int) -> tuple[nn.Module, int]:
    return nn.Sequential(nn.Linear(length, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()), 128


def _small_cnn(side: int) -> tuple[nn.Module, int]:
    convolutions = nn.Conv2d(3, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()
    cells = min(side // 4, 8)
    pool = nn.AdaptiveAvgPool2d(cells) if side // 4 > cells else nn.Identity()
    return nn.Sequential(*convolutions, pool, nn.Flatten(), nn.Linear(32 * cells**2, 128), nn.ReLU()), 128


def _two_conv(side: int) -> tuple[nn.Module, int]:
    """The CIFAR-10 network of the SCBM and Minimal CBM papers, which run it at 224 px."""
    cells = (((side - 2) // 3 - 2) // 3) // 2
    if cells < 1:
        raise UserError(f"two_conv needs backbone.image_size of at least 26, not {side}.")
    convolutions = nn.Conv2d(3, 32, 5, 3), nn.ReLU(), nn.Conv2d(32, 64, 5, 3), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*convolutions, nn.Dropout(0.25), nn.Flatten(), nn.Linear(64 * cells**2, 256), nn.ReLU()), 256


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    """A CIFAR-style block, whose shortcut subsamples and pads with zeros."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.stride = outputs // inputs
        self.padding = (outputs - inputs) // 2
        self.body = nn.Sequential(_convolution(inputs, outputs, self.stride), nn.ReLU(), _convolution(outputs, outputs))

    def forward(self, images: Tensor) -> Tensor:
        shortcut = F.pad(images[..., :: self.stride, :: self.stride], (0, 0, 0, 0, self.padding, self.padding))
        return F.relu(self.body(images) + shortcut)


def _resnet20(side: int) -> tuple[nn.Module, int]:
    widths = [16] * 4 + [32] * 3 + [64] * 3
    blocks = map(_Residual, widths, widths[1:])
    return nn.Sequential(_convolution(3, 16), nn.ReLU(), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten()), 64


FOR_VECTORS: dict[str, Maker] = {"identity": _identity, "mlp": _mlp}
FOR_IMAGES: dict[str, Maker] = {"small_cnn": _small_cnn, "two_conv": _two_conv, "resnet20": _resnet20}
BUILT_IN = FOR_VECTORS | FOR_IMAGES
