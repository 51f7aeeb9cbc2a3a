"""A user's own network as the backbone."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple, TypeVar

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import nn

from cbmcore.config.digests import digest
from cbmcore.config.errors import UserError, some, unknown
from cbmcore.config.registry import Registry
from cbmcore.models.encoders.small_networks import BUILT_IN

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
Maker = TypeVar("Maker", bound=Callable[..., nn.Module])


@dataclass(frozen=True)
class OwnBackbone:
    """A backbone that the user registered, with the inputs that it expects."""

    make: Callable[..., nn.Module]
    reads: str
    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def build(self, size: int, weights: str) -> nn.Module:
        network = self.make(size=size) if "size" in inspect.signature(self.make).parameters else self.make()
        if not isinstance(network, nn.Module):
            raise UserError(f"{self.make.__name__} must return a torch.nn.Module, not {type(network).__name__}.")
        if weights:
            try:  # The file may hold more, such as a classifier.
                missing, _ = network.load_state_dict(safetensors.torch.load_file(weights), strict=False)
            except (RuntimeError, SafetensorError) as error:
                raise UserError(f"{weights} doesn't fit your backbone: {' '.join(str(error).split())[:300]}") from None
            if missing:
                raise UserError(f"{weights} lacks {len(missing)} of your backbone's weights: {some(missing)}.")
        return network


BACKBONES = Registry[OwnBackbone]("backbone", is_own=lambda entry: True)


class FrozenKeys(NamedTuple):
    """The hashes that identify a user's frozen backbone."""

    weights: str
    """Of those that it starts with, wherever it loads them from."""
    answer: str
    """Of what it makes of a fixed image, which follows its code. It may differ between processors."""


@cache
def frozen_keys(backbone: OwnBackbone, size: int) -> FrozenKeys:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        network = backbone.build(size, "").eval()
        answer = None
        with suppress(RuntimeError, AttributeError):  # Building the backbone says what is wrong with it.
            answer = network(torch.rand(1, 3, size, size)).numpy()
    weights = [tensor.detach().float().numpy() for tensor in network.state_dict().values()]
    return FrozenKeys(digest(*weights), digest(answer))


def register_backbone(
    name: str,
    *,
    reads: Literal["images", "features"] = "images",
    image_size: int = 224,
    mean: tuple[float, float, float] = IMAGENET[0],
    std: tuple[float, float, float] = IMAGENET[1],
) -> Callable[[Maker], Maker]:
    """Make a module's class, or a function that returns a module, available as `backbone.name`.

    The module maps images [B, 3, size, size] or features [B, size] to [B, any width]. If the class or function has an
    argument `size`, it is given that. `backbone.weights=FILE.safetensors` loads your checkpoint into it. It is trained,
    unless it reads images and you give `backbone.weights` or `backbone.frozen=true`.

    Args:
        name: What configs call it.
        reads: `"images"` or `"features"`.
        image_size: The default of `backbone.image_size`.
        mean: Of each colour channel, on a scale from 0 to 1. It is taken off each image.
        std: Each channel is then divided by this.

    Examples:
        >>> @cbmcore.register_backbone("wide", reads="features")
        ... def wide(size):
        ...     return torch.nn.Sequential(torch.nn.Linear(size, 256), torch.nn.GELU())
        >>> run = cbmcore.train({"data.name": "table", "model.name": "cbm", "backbone.name": "wide"}, "table.csv")
        >>> run.model.problem.features
        256
    """
    if name in (*BUILT_IN, "auto"):
        raise UserError(f"'{name}' is a built-in backbone. Give yours another name.")
    if reads not in ("images", "features"):
        raise unknown("value of reads:", reads, ("images", "features"))

    def add(make: Maker) -> Maker:
        BACKBONES.register(name)(OwnBackbone(make, reads, image_size, tuple(mean), tuple(std)))
        return make

    return add
