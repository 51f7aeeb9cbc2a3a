"""Results stay as they were pinned."""

import json

import pytest
import seeded


@pytest.mark.parametrize("case", seeded.CASES)
def test_seeded_losses_and_metrics(case, table):
    pinned, measured = json.loads(seeded.FILE.read_text())[case], seeded.measure(case, table)
    assert seeded.changed_under_one_version(pinned, measured) == [], "raise their versions, then run tests/seeded.py"
    assert measured == {part: seeded.close_to(values, part) for part, values in pinned.items()}, "run tests/seeded.py"


def test_a_changed_value_is_pinned_only_under_a_new_version():
    pinned = {"training": {"version": 1, "epoch 1": 2.0}, "urr": {"version": 2, "urr_task at 8": 0.3}}
    changed = pinned | {"urr": {"version": 2, "urr_task at 8": 0.4}}
    assert seeded.changed_under_one_version(pinned, changed) == ["urr"]
    assert seeded.changed_under_one_version(pinned, pinned | {"urr": changed["urr"] | {"version": 3}}) == []
    assert seeded.changed_under_one_version(pinned, pinned | {"training": {"version": 1, "epoch 1": 2.1}}) == [
        "training"
    ]
