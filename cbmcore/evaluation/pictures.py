"""The numbers behind the Minimal CBM paper's Figures 6 and 7, so that the report can draw them without a model."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from cbmcore.data.inputs import Vectors
from cbmcore.training.observed import Observed

_GRID, _BINS = 64, 40


@torch.no_grad()
def decision_map(seen: Observed) -> Iterator[dict[str, Any]]:
    """For two input features: the first concept's likeliest value and its two highest probabilities, on a grid."""
    inputs, model = seen.dataset.inputs, seen.model
    if (
        model.no_concepts
        or not isinstance(inputs, Vectors)
        or inputs.values.shape[1] != 2
        or model.columns.offsets[1] < 2
    ):
        return
    points = inputs.values[seen.rows]
    grid = torch.cartesian_prod(*(torch.linspace(axis.min(), axis.max(), _GRID) for axis in inputs.values.T))
    state = model.encode(seen.network.features(seen.network.standardise(grid.to(seen.state.device)))[0])
    top = model.concept_probabilities(state)[:, : model.columns.offsets[1]].topk(2)
    for series, values in {
        "value": top.indices[:, 0],
        "first": top.values[:, 0],
        "second": top.values[:, 1],
    }.items():
        yield {
            "series": series,
            "x": grid[:, 0].numpy(),
            "y": grid[:, 1].numpy(),
            "value": values.float().cpu().numpy(),
        }
    yield {
        "series": "sample",
        "x": points[:, 0],
        "y": points[:, 1],
        "value": seen.dataset.concept_values[seen.rows, seen.order[0]],
    }


def latent_density(seen: Observed) -> Iterator[dict[str, Any]]:
    """For the first column: p(z | c = 0) and p(z | c = 1), and the 5th and 95th percentiles of z."""
    if seen.model.no_concepts or seen.representation.shape[2] > 1 or seen.model.columns.continuous[0]:
        return
    z, truth, known = (
        v.cpu().numpy() for v in (seen.representation[:, 0, 0], seen.truth.concepts[:, 0], seen.truth.known[:, 0])
    )
    edges = np.histogram_bin_edges(z.astype(float), _BINS)
    for value, series in enumerate(("absent", "present")):
        if (chosen := known & (truth == value)).any():
            yield {
                "series": series,
                "x": (edges[1:] + edges[:-1]) / 2,
                "value": np.histogram(z[chosen], edges, density=True)[0],
            }
    yield {"series": "percentile", "x": np.percentile(z, [5, 95]), "value": np.array([5.0, 95.0])}


PICTURES = {"decision_map": decision_map, "latent_density": latent_density}
