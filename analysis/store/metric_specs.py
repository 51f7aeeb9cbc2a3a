"""What a run's row says of each of its metrics. `cbmcore` writes these, as the fields of its `MetricSpec`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any, Self


@dataclass(frozen=True)
class StoredPolicy:
    label: str
    name: str
    by_group: bool = False
    error: float = 0.0
    second: bool = False
    is_oracle: bool = False
    realign: bool = False

    @property
    def marked(self) -> str:
        """Its label, with a warning if it knows the truth."""
        return f"{self.label} (oracle)" if self.is_oracle and self.name != "oracle" else self.label


@dataclass(frozen=True)
class StoredMetric:
    name: str
    part: str = ""
    """The part of the evaluation that computed it."""
    unit: str = "number"
    """A `fraction` is shown in percent."""
    higher_is_better: bool = True
    needs: tuple[str, ...] = ()
    built_in: bool = True
    policy: StoredPolicy | None = None
    """For the area under a correction curve: that curve's policy."""
    target: float | None = None
    """For a result of the stopping rule: the accuracy that the rule aims for."""

    @property
    def in_percent(self) -> bool:
        return self.unit == "fraction"

    @classmethod
    def of(cls, facts: Mapping[str, Any]) -> Self:
        known = {field.name: facts[field.name] for field in fields(cls) if field.name in facts}
        known["needs"] = tuple(map(str, facts.get("needs", ())))
        known["policy"] = StoredPolicy(**facts["policy"]) if facts.get("policy") else None
        return cls(**known)


Specs = Mapping[str, StoredMetric]


@lru_cache(maxsize=256)
def decode_specs(text: str) -> Specs:
    return {facts["name"]: StoredMetric.of(facts) for facts in json.loads(text)}


def encode_specs(specs: Specs) -> str:
    """Fields at their default are left out, since every run carries this."""

    def facts(spec: StoredMetric) -> dict[str, Any]:
        return {f.name: getattr(spec, f.name) for f in fields(spec) if getattr(spec, f.name) != f.default}

    return json.dumps([facts(specs[name]) for name in sorted(specs)], default=vars, separators=(",", ":"))
