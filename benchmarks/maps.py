"""Whether the maps show where a concept is: on the demo's drawn birds, whose parts we know, and on WBCAtt's cells.

The cells need `CBMSWEEP_TEST_DATA`, and take about five minutes once their features are cached.
"""

import os
from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import torch

import cbmcore
from benchmarks.harness.measuring import medians
from benchmarks.layers import CUSTOM
from cbmcore.data.inputs import samples_of
from cbmcore.data.sources.toy_birds import MARKINGS, PARTS
from cbmcore.evaluation.concept_maps import LEAST_RATIO, Deletion, map_concepts
from cbmcore.runtime.arrays import Array

DRAWN_BIRDS = 100
CELLS = 20
_PART_SIDE = 6
_DARKEST_MARKING = 105
# These parts always have the same markings, so either is the right place.
_TWINS = {"crown": "belly", "belly": "crown", "throat": "undertail", "undertail": "throat"}


def _maps(model: cbmcore.Predictor, pixels: Array, concepts: list[int]) -> Deletion:
    deployed = model.deployed
    return map_concepts(deployed.network.model, lambda x: deployed.encode(x)[0], torch.tensor(pixels), concepts)


def _is_visible(pixels: Array, concept: str) -> bool:
    part, colour = concept.split("::")
    row, column = np.add(PARTS[part], np.multiply(divmod(list(MARKINGS).index(colour), 2), 3))
    return bool(pixels[row : row + 3, column : column + 3].mean((0, 1)).max() > _DARKEST_MARKING)


def _is_on(part: str, peak: tuple[int, ...]) -> bool:
    return all(0 <= place - start < _PART_SIDE for place, start in zip(peak, PARTS[part], strict=True))


def drawn_birds(scratch: Path) -> Iterator[str]:
    config = {"data.name": "toy_birds", "model.name": "cbm", "model.concept_weight": 0.3}
    trained = cbmcore.train(config | {"train.epochs": 9, "train.batch_size": 64, "train.head_lr": 2e-2})
    model = cbmcore.Predictor(cbmcore.export(trained, scratch / "birds"))
    outcomes = []
    for pixels in trained.feed("test").select(torch.arange(DRAWN_BIRDS))[0].cpu().numpy():
        visible = [j for j, name in enumerate(model.concept_names) if _is_visible(pixels, name)]
        found = _maps(model, pixels, visible) if visible else None
        for j, heat, ratio in zip(visible, found.heat, found.ratio, strict=True) if found else ():
            part = model.concept_names[j].partition("::")[0]
            peak = divmod(int(heat.argmax()), heat.shape[1])
            on_a_twin = _is_on(_TWINS.get(part, part), peak)
            outcomes.append((_is_on(part, peak), _is_on(part, peak) or on_a_twin, bool(ratio >= LEAST_RATIO)))
    on_its_part, on_either, is_shown = np.array(outcomes).T
    yield (
        f"{len(outcomes)} visible markings: the peak is on the marking's part for {on_its_part.mean():.0%}, and "
        f"on it or its twin for {on_either.mean():.0%}. {is_shown.mean():.0%} of the maps pass their test"
    )


def cells(root: Path, scratch: Path) -> Iterator[str]:
    keys = {"data.name": "wbcatt", "model.name": "cbm", "model.concept_weight": 0.3, "backbone.layers": "quarters"}
    trained = cbmcore.train(CUSTOM | keys, root / "wbcatt")
    model = cbmcore.Predictor(cbmcore.export(trained, scratch / "cells"))
    rows = np.random.default_rng(0).permutation(trained.dataset.rows("test"))[:CELLS]
    files = samples_of(trained.dataset.inputs.take(rows))
    (seconds,) = medians([partial(model.maps, files[0])], 5)
    yield f"four maps of one cell, with their tests: {seconds:.2f} s"

    concepts = list(range(len(model.concept_names)))
    images = [np.asarray(model.prepare(file)) for file in files]
    found = [_maps(model, pixels, concepts) for pixels in images]
    top = torch.stack([of_cell.top_effect for of_cell in found])
    chance = torch.stack([of_cell.random_effect for of_cell in found])
    for j, name in enumerate(model.concept_names):
        shown = (top[:, j] >= LEAST_RATIO * chance[:, j]).sum()
        yield f"{name}: deletion {top[:, j].mean() / chance[:, j].mean():.1f}; {shown} of {CELLS} maps pass"

    shuffled = deepcopy(model)
    torch.manual_seed(0)
    shuffled.deployed.network.model.get_submodule("encoder")[-1].reset_parameters()  # type: ignore[index]
    heats = torch.cat([of_cell.heat for of_cell in found[:3]]).flatten(1)
    others = torch.cat([_maps(shuffled, pixels, concepts).heat for pixels in images[:3]]).flatten(1)
    correlations = [np.corrcoef(heat, other)[0, 1] for heat, other in zip(heats, others, strict=True)]
    yield f"with the concept layer's weights at random, the maps correlate with these by {np.nanmean(correlations):.2f}"


def run(scratch: Path) -> Iterator[str]:
    yield from drawn_birds(scratch)
    root = os.environ.get("CBMSWEEP_TEST_DATA")
    if root:
        yield from cells(Path(root), scratch)
