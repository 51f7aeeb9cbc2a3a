"""The numbers behind the Minimal CBM paper's Figures 6 and 7, so that the report can draw them without a model."""

from collections.abc import Iterator

import numpy as np
import torch

from cbmcore.data.inputs import Vectors
from cbmcore.evaluation.needs import Need
from cbmcore.evaluation.part import Context, Part
from cbmcore.runtime.arrays import Array
from cbmcore.store.rows import Rows
from cbmcore.training.observed import Observed

_GRID = 64
_BINS = 40


def _series(seen: Observed, picture: str, series: str, **columns: Array) -> Rows:
    return Rows("pictures", {"split": seen.split, "picture": picture, "series": series} | columns)


@torch.no_grad()
def _decision_map(seen: Observed, _: Context) -> Iterator[Rows]:
    """For two input features: the first concept's likeliest value and its two highest probabilities, on a grid."""
    inputs = seen.dataset.inputs
    model = seen.model
    network = seen.network
    width = model.columns.offsets[1]
    if not isinstance(inputs, Vectors) or inputs.values.shape[1] != 2 or inputs.gaps or width < 2:
        return
    grid = torch.cartesian_prod(*(torch.linspace(axis.min(), axis.max(), _GRID) for axis in inputs.values.T))
    state = model.encode(network.features(network.standardise(grid.to(seen.state.device)))[0])
    top = model.concept_probabilities(state)[:, :width].topk(2)
    x, y = grid.T.numpy()
    for series, values in (("value", top.indices[:, 0]), ("first", top.values[:, 0]), ("second", top.values[:, 1])):
        yield _series(seen, "decision_map", series, x=x, y=y, value=values.float().cpu().numpy())
    x, y = inputs.values[seen.rows].T
    yield _series(seen, "decision_map", "sample", x=x, y=y, value=seen.dataset.concept_values[seen.rows, seen.order[0]])


def _latent_density(seen: Observed, _: Context) -> Iterator[Rows]:
    """For the first column: p(z | c = 0) and p(z | c = 1), and the 5th and 95th percentiles of z."""
    if seen.representation.shape[2] > 1 or seen.model.columns.continuous[0]:
        return
    z = seen.representation[:, 0, 0].cpu().numpy()
    truth = seen.truth.concepts[:, 0].cpu().numpy()
    known = seen.truth.known[:, 0].cpu().numpy()
    edges = np.histogram_bin_edges(z.astype(float), _BINS)
    for value, series in enumerate(("absent", "present")):
        chosen = known & (truth == value)
        if chosen.any():
            density = np.histogram(z[chosen], edges, density=True)[0]
            yield _series(seen, "latent_density", series, x=(edges[1:] + edges[:-1]) / 2, value=density)
    yield _series(seen, "latent_density", "percentile", x=np.percentile(z, [5, 95]), value=np.array([5.0, 95.0]))


PICTURES = (
    Part("decision_map", _decision_map, needs=(Need.CONCEPTS,)),
    Part("latent_density", _latent_density, needs=(Need.CONCEPTS,), reads_representation=True),
)
