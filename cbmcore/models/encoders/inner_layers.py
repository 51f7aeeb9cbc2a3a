"""Reading an encoder's inner layers. A layer is a transformer's block, or a convolutional network's stage.

Layers count from 1. `OUTPUT` stands for the encoder's usual pooled output.
"""

import math
import re
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cbmcore.config.errors import UserError

OUTPUT = "output"
QUARTERS = "quarters"
"""The layers at a quarter, a half, three quarters and all of an encoder's depth."""


def parse_layers(text: str) -> list[str]:
    return [word for word in re.split(r"[\s,-]+", text.lower()) if word]


def joined(layers: Iterable[str]) -> str:
    """Spell layers in the one way that a run id hashes: rising, with the output last."""
    return ",".join(sorted(set(layers), key=lambda layer: math.inf if layer == OUTPUT else int(layer)))


def resolved_layers(text: str, depth: int, name: str) -> str:
    """Check `backbone.layers` against an encoder of this depth, which is 0 if it has no layers to read."""
    offered = [*map(str, range(1, depth + 1)), OUTPUT]
    layers = []
    for word in parse_layers(text) or [OUTPUT]:
        if word == QUARTERS:
            layers += [str(math.ceil(depth * quarter / 4)) for quarter in range(1, 5)] if depth else [OUTPUT]
        elif word in offered:
            layers.append(word)
        elif depth:
            raise UserError(f"backbone.layers: {name} has no layer {word}. It has 1 to {depth}, and `{OUTPUT}`.")
        else:
            raise UserError(f"backbone.layers: {name} has only `{OUTPUT}`. Layers are timm's and Hugging Face's.")
    return joined(layers)


@dataclass(frozen=True)
class LayerLayout:
    """Where an encoder's layers are, and how their outputs are arranged."""

    modules: list[str]
    prefix_tokens: int = 0
    """How many tokens stand before the patches or words. The first is the class token."""
    has_channels_last: bool = False

    @classmethod
    def of_timm(cls, model: Any) -> Self:
        """Take the layers that timm itself lists as a model's features."""
        names = dict(model.named_modules())
        listed = [info["module"] for info in getattr(model, "feature_info", ())]
        modules = listed if all(name and name in names for name in listed) else []
        return cls(modules, getattr(model, "num_prefix_tokens", 0), getattr(model, "output_fmt", "") == "NHWC")

    @classmethod
    def of_transformers(cls, pooled: Any) -> Self:
        """Take the outermost list of modules, whose outputs are transformers' `hidden_states`."""
        lists = ((name, module) for name, module in pooled.named_modules() if isinstance(module, nn.ModuleList))
        name, blocks = next(lists, ("", nn.ModuleList()))
        parameters = [name.rpartition(".")[2] for name, _ in pooled.named_parameters()]
        has_class_token = pooled.reads == "text" or not {"cls_token", "class_embedding"}.isdisjoint(parameters)
        registers = getattr(pooled.model.config, "num_register_tokens", 0)
        return cls([f"{name}.{number}" for number in range(len(blocks))], has_class_token + registers)

    def pooled(self, states: Tensor, is_word: Tensor | None) -> Tensor:
        """Return [B, width] a stage's mean over the image, or a block's class token beside its other tokens' mean."""
        if states.ndim == 4:
            return states.mean((1, 2) if self.has_channels_last else (2, 3))
        tokens = F.layer_norm(states, states.shape[-1:])  # A few tokens are huge, and would swamp the mean.
        others = tokens[:, self.prefix_tokens :]
        if is_word is None:
            mean = others.mean(1)
        else:
            weights = is_word[:, self.prefix_tokens :, None]
            mean = (others * weights).sum(1) / weights.sum(1).clamp(min=1)
        return torch.cat([tokens[:, 0], mean], 1) if self.prefix_tokens else mean


class _DeepestLayerReached(Exception):
    """Ends a forward pass once every wanted layer has been read."""


def read_layers(body: nn.Module, layout: LayerLayout, layers: list[str], inputs: Tensor) -> list[Tensor]:
    """Return the pooled features of these layers, from one pass that goes no deeper than the last of them."""
    is_word = None if inputs.is_floating_point() else inputs >= 0
    found: dict[str, Tensor] = {}

    def keep(layer: str, module: nn.Module, arguments: object, output: Any) -> None:
        found[layer] = layout.pooled(output if isinstance(output, Tensor) else output[0], is_word)
        if layer == layers[-1] and not torch.compiler.is_compiling():  # A compiler drops the rest by itself.
            raise _DeepestLayerReached

    with ExitStack() as hooks, suppress(_DeepestLayerReached):
        for layer in layers:
            if layer != OUTPUT:
                module = body.get_submodule(layout.modules[int(layer) - 1])
                hooks.enter_context(module.register_forward_hook(partial(keep, layer)))
        found[OUTPUT] = body(inputs)
    return [found[layer] for layer in layers]
