"""Results, run ids and cache keys stay as they were pinned."""

import json

import pytest
import seeded

import cbmcore
from cbmcore.models.parts.backbones import BackboneConfig
from cbmcore.training.features import network_inputs


@pytest.mark.parametrize("case", seeded.CASES)
def test_seeded_losses_and_metrics(case, table):
    pinned, measured = json.loads(seeded.FILE.read_text())[case], seeded.measure(case, table)
    assert measured.keys() == pinned.keys()
    for part, values in pinned.items():
        assert measured[part] == pytest.approx(values, rel=2e-3, abs=0 if part == "training" else 0.015), part


def test_cache_keys():
    inputs = cbmcore.load("toy_shapes", samples=100).inputs
    frozen = BackboneConfig(name="resnet10t", pretrained=False, image_size=32).resolve(inputs)
    trained = BackboneConfig(name="small_cnn").resolve(inputs)
    files = [network_inputs(inputs, backbone, "fp32").filename for backbone in (frozen, trained)]
    assert [f"{file.parent.name}/{file.stem}" for file in files] == [
        "features/8ec944e8b72825e7",
        "pixels/bd831a1cda6837a9",
    ]
