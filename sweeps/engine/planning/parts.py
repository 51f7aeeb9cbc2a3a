"""Which parts of an evaluation a run needs, and the keys that tell whether stored ones are still those."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cache

from analysis.store.metric_specs import StoredMetric
from analysis.store.runs import PartState
from analysis.store.selection import Objective
from cbmcore.base.cache import digest
from cbmcore.base.errors import UserError
from cbmcore.evaluation.catalogue import find_part, objective_spec
from cbmcore.evaluation.correcting.costs import Costs, read_costs
from cbmcore.evaluation.evaluator import EvalConfig
from cbmcore.evaluation.metrics.spec import MetricSpec
from cbmcore.evaluation.part import Part
from cbmcore.models.protocol import ConceptModel

CodeKey = Callable[[object], str]
"""Gives a key of the user's code behind one of their definitions."""


@dataclass(frozen=True)
class PartRequest:
    state: PartState
    repeats: int
    costs: Costs = ()

    def merged(self, other: "PartRequest") -> "PartRequest":
        """One request that serves two arms. A run stores each part once, so the one with more repeats decides."""
        larger = max(self, other, key=lambda request: request.repeats)
        on_validation = self.state.on_validation or other.state.on_validation
        with_scores = self.state.with_scores or other.state.with_scores
        return PartRequest(PartState(larger.state.key, on_validation, with_scores), larger.repeats, larger.costs)


@cache
def as_stored(spec: MetricSpec) -> StoredMetric:
    return StoredMetric.of(asdict(spec))


def parse_objectives(labels: str | Sequence[str]) -> list[Objective]:
    labels = [labels] if isinstance(labels, str) else labels
    if not 1 <= len(labels) <= 2:
        raise UserError("A search takes one objective or two.")
    return [Objective.parse(label, lambda name: as_stored(objective_spec(name))) for label in labels]


def settings_key(part: Part, repeats: int, code_key: CodeKey, costs: Costs) -> str:
    """What a part's values depend on beside the run and our own code."""
    words = [*dict.fromkeys(map(code_key, part.own_functions)), f"{repeats} repeats" if part.is_random else ""]
    words += [f"costs {digest(costs)}"] if costs and part.is_curve else []
    return ", ".join(filter(None, words))


def repeats_in(key: str) -> int:
    found = re.search(r"(\d+) repeats", key)
    return int(found[1]) if found else 1


def request_for(
    part: Part,
    model: type[ConceptModel],
    repeats: int,
    code_key: CodeKey,
    with_scores: bool,
    on_validation: bool = False,
    costs: Costs = (),
) -> PartRequest:
    """Version 1 is left out of a key, as it was before parts had versions."""
    version = part.version_for(model)
    words = [f"version {version}" if version > 1 else "", settings_key(part, repeats, code_key, costs)]
    key = ", ".join(filter(None, words))
    state = PartState(key, part.on_validation or on_validation, with_scores and part.has_scores)
    return PartRequest(state, repeats, costs)


def trial_parts(objectives: Iterable[Objective]) -> list[Part]:
    """A search trial computes only its objectives."""
    return [find_part(name) for name in dict.fromkeys(["levels", *(o.metric.part for o in objectives)])]


def requests_for(
    evaluation: EvalConfig, objectives: list[Objective], is_trial: bool, model: type[ConceptModel], code_key: CodeKey
) -> dict[str, PartRequest]:
    requests, costs = {}, read_costs(evaluation.costs)
    for_objectives = [part.name for part in trial_parts(objectives)]
    with_scores = evaluation.predictions and not is_trial
    for part in trial_parts(objectives) + ([] if is_trial else evaluation.parts()):
        on_validation = part.name in for_objectives or (evaluation.validate_policies and part.is_curve)
        requests[part.name] = request_for(part, model, evaluation.repeats, code_key, with_scores, on_validation, costs)
    return requests
