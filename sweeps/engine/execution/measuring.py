"""Computing the requested parts of a run's evaluation, for a new run or for one that is already stored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from cbmcore.data.words import listed
from cbmcore.evaluation.catalogue import find_part, objective_spec
from cbmcore.evaluation.evaluator import Evaluation, PartResult, without_hidden
from cbmcore.store.rows import Row, Rows
from cbmcore.store.runs import PartState, StoredRun, part_columns
from cbmcore.store.selection import Objective
from cbmcore.store.specs import MetricSpec, encode_specs
from cbmcore.store.writer import Store
from cbmcore.training.config import all_section_types
from cbmcore.training.run import Run
from sweeps.engine.planning.parts import PartRequest


def splits_of(role: str) -> tuple[str, ...]:
    """Return the splits that a run is scored on. A search trial never sees the test split."""
    return ("val",) if role == "search" else ("val", "test")


def watched_metric(objective: Objective) -> str:
    """Return the validation metric that stands for a run while it trains: its objective, unless that is costly."""
    return objective.metric.name if objective_spec(objective.metric.name).each_epoch else "score"


def value_of(objective: Objective, results: Sequence[PartResult]) -> float | None:
    """The objective's validation value at the highest level."""
    validation = [result for result in results if result.seen.split == "val"]
    measured = [m for result in validation for m in result.measurements if m.metric == objective.metric.name]
    return max(measured, key=lambda measurement: measurement.level).value if measured else None


@dataclass(frozen=True)
class Measured:
    """The parts of an evaluation that were just computed, and how."""

    results: list[PartResult]
    states: dict[str, PartState]

    def specs(self) -> dict[str, MetricSpec]:
        return {spec.name: spec for result in self.results for spec in result.specs()}

    def rows(self) -> list[Rows]:
        """Return the rows to store. Only test samples are resampled, so only they keep their own scores."""
        rows = []
        for result in self.results:
            rows += result.rows(self.states[result.part.name].with_scores and result.seen.split == "test")
        return rows


def measure(
    evaluation: Evaluation, role: str, requests: Mapping[str, PartRequest], owners: Mapping[str, str] | None = None
) -> Measured:
    """Compute each part on the run's last split, and also on validation if the request asks for that."""
    splits = splits_of(role)
    results = []
    for name, request in requests.items():
        key = request.state.key
        if request.test_set:
            results.append(evaluation.measure_further_set(request.test_set, tuple(listed(key.policies)), key.repeats))
            continue
        for split in splits if request.state.on_validation else splits[-1:]:
            results.append(evaluation.measure(find_part(name), split, key.repeats or 1, request.costs))
    return Measured(without_hidden(results, owners), {name: request.state for name, request in requests.items()})


def add_parts(
    store: Store,
    row: Row,
    run: Run,
    requests: Mapping[str, PartRequest],
    score_levels: Sequence[int],
    objectives: Sequence[Objective] = (),
) -> Row:
    """Compute these parts of a stored run, in the place of any earlier values. Returns its new row."""
    stored = StoredRun.of(row)
    requests = {name: _at_least(request, stored.parts.get(name)) for name, request in requests.items()}
    other_specs = {name: spec for name, spec in stored.specs.items() if spec.part not in requests}
    owners = {name: spec.part for name, spec in other_specs.items() if not spec.built_in and spec.part in stored.parts}
    evaluation = Evaluation(run, splits_of(row["role"]), tuple(score_levels))
    measured = measure(evaluation, row["role"], requests, owners)

    row = store.replace_parts(row, all_section_types(), list(requests), measured.rows())
    row |= part_columns(stored.parts | measured.states)
    row["metric_specs"] = encode_specs({o.metric.name: o.metric for o in objectives} | other_specs | measured.specs())
    if objectives:
        row["objective_name"] = ",".join(objective.label for objective in objectives)
        row |= store.objective_values(row["run_id"], objectives)
    store.write_row(row, all_section_types())
    return row


def _at_least(request: PartRequest, stored: PartState | None) -> PartRequest:
    """Widen a request to cover what is stored already, since another study may rely on that."""
    if stored is None:
        return request
    return request.merged(replace(request, state=replace(stored, key=request.state.key)))
