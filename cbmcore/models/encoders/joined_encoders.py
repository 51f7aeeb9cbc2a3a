"""The frozen encoders of a case's several inputs, as the one module that an export holds."""

import torch
from torch import Tensor, nn

from cbmcore.models.encoders.pipeline import Pipeline

PRESENT = "present"


def input_key(place: int) -> str:
    """Return the name of a part's tensor, which is also its name in `model.onnx`."""
    return f"input_{place + 1}"


class JoinedEncoders(nn.Module):
    """Maps each part's prepared input, and a mask [B, parts] of those that are present, to their features in a row.

    A missing part's features are NaN. All views share one encoder.
    """

    def __init__(self, pipeline: Pipeline, load_weights: bool = True) -> None:
        super().__init__()
        self._parts = pipeline.parts
        by_kind = {part.reads: part for part in pipeline.parts if part.reads != "features"}
        self.encoders = nn.ModuleDict({kind: part.build(load_weights) for kind, part in by_kind.items()})

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor]:
        pieces = []
        for place, part in enumerate(self._parts):
            features = inputs[input_key(place)]
            if part.preprocessing:
                features = part.preprocessing(features)
            if part.reads != "features":
                features = self.encoders[part.reads](features)[0].float()
            pieces.append(torch.where(inputs[PRESENT][:, place, None], features, torch.nan))
        return (torch.cat(pieces, 1),)
