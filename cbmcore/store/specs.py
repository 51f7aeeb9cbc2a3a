"""What is known of a metric or a correction policy beside its values. A run's row holds this for each metric."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from typing import Any, Literal, Self

Unit = Literal["fraction", "number"]
Rate = Literal["over_samples", "over_classes"]
"""What a rate, which lies from 0 to 1, is a mean over. That decides how its interval is computed."""


@dataclass(frozen=True)
class Policy:
    """A way of choosing corrections, and the expert who makes them."""

    label: str
    """`NAME[:group][:realign][:error=P, :second or :rates]`, such as `random:group` or `prefix:error=0.1`."""
    name: str
    by_group: bool = False
    error: float = 0.0
    """The chance that the expert gives a wrong value."""
    second: bool = False
    """Whether the expert gives the dataset's recorded answers."""
    is_oracle: bool = False
    realign: bool = False
    """Whether a network updates the other concepts after each correction."""
    rates: bool = False
    """Whether the expert's answers are drawn at the dataset's answer rates."""
    weighs_answers: bool = False
    """Whether an answer is evidence about the class, and not a fact that the model is given."""

    @property
    def has_real_answers(self) -> bool:
        return self.second or self.rates

    @property
    def has_perfect_expert(self) -> bool:
        """Whether the expert reads out the dataset's labels."""
        return not self.has_real_answers and not self.error

    @property
    def marked(self) -> str:
        """Its label, with a warning if it knows the truth."""
        return f"{self.label} (oracle)" if self.is_oracle and self.name != "oracle" else self.label

    @property
    def follows_prefixes(self) -> bool:
        """Whether k corrections are the model's first k concepts, which a matched head can read."""
        return self.name == "prefix" and not self.by_group and not self.realign


@dataclass(frozen=True)
class MetricSpec:
    """A metric's unit, direction and needs. Nothing reads a meaning out of a metric's name."""

    name: str
    part: str = ""
    """The part of the evaluation that computes it."""
    unit: Unit = "number"
    """A fraction is shown in percent."""
    higher_is_better: bool = True
    needs: tuple[str, ...] = ()
    built_in: bool = True
    policy: Policy | None = None
    """For the area under a correction curve: that curve's policy."""
    target: float | None = None
    """For a result of the stopping rule: the accuracy that the rule aims for."""
    rate: Rate | None = None
    """None for a metric that is no rate."""
    test_set: str = ""
    """The further test set that it is measured on, if any."""
    each_epoch: bool = field(default=False, compare=False)
    """Whether it is cheap enough to measure during training, so that a search on it can prune. It isn't stored."""
    is_objective: bool = field(default=True, compare=False)
    """Whether a search may optimise it. It isn't stored."""

    @property
    def in_percent(self) -> bool:
        return self.unit == "fraction"

    @classmethod
    def from_json(cls, facts: dict[str, Any]) -> Self:
        policy = Policy(**facts["policy"]) if facts.get("policy") else None
        return replace(cls(**facts), needs=tuple(facts.get("needs", ())), policy=policy)


Specs = Mapping[str, MetricSpec]


def changed_fields(record: Any) -> dict[str, Any]:
    """A dataclass's stored fields, less those at their default."""
    stored = [info for info in fields(record) if info.compare]
    return {info.name: getattr(record, info.name) for info in stored if getattr(record, info.name) != info.default}


@lru_cache(maxsize=256)
def decode_specs(text: str) -> Specs:
    return {facts["name"]: MetricSpec.from_json(facts) for facts in json.loads(text)}


def encode_specs(specs: Specs) -> str:
    return json.dumps([changed_fields(specs[name]) for name in sorted(specs)], default=vars, separators=(",", ":"))


def comparator_metric(column: str, metric: str) -> str:
    """Return the name under which a run stores one score of a column of `data.comparators`."""
    return f"comparator[{column}]_{metric}"


def comparators_in(metrics: Iterable[str]) -> list[str]:
    """Return the columns that `comparator_metric` has named among these metrics."""
    matches = (re.fullmatch(r"comparator\[(.*)\]_auroc", metric) for metric in metrics)
    return [match[1] for match in matches if match]


def on_test_set(name: str, metric: str) -> str:
    """Return the name under which a run stores one score on a set of `data.test_sets`. The test split has no name."""
    return f"on[{name}]_{metric}" if name else metric


def noise_set_name(share: float) -> str:
    """Return the name of the further test set whose images have this share of noise."""
    return f"noise {share:g}"


def noise_share(name: str) -> float | None:
    """Return the share that `noise_set_name` has named, or None for another set."""
    match = re.fullmatch(r"noise (\d[\d.]*(?:e-\d+)?)", name)
    return float(match[1]) if match else None
