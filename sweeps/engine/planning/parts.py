"""Which parts of an evaluation a run needs, and the keys that tell whether stored ones are still those."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from cbmcore.config.digests import digest
from cbmcore.config.errors import UserError
from cbmcore.data.dataset import Dataset
from cbmcore.data.test_sets import FurtherTestSet
from cbmcore.evaluation.catalogue import data_parts, find_part, model_parts, objective_spec, people_parts
from cbmcore.evaluation.costs import Costs
from cbmcore.evaluation.evaluator import EvalConfig
from cbmcore.evaluation.further_sets import further_set_part
from cbmcore.evaluation.part import Part
from cbmcore.evaluation.policies.policy import parse_policy
from cbmcore.models.protocol import ConceptModel
from cbmcore.store.runs import PartKey, PartState
from cbmcore.store.selection import Objective
from sweeps.engine.planning.own_code import OwnCode


@dataclass(frozen=True)
class PartRequest:
    """How one part of a run's evaluation is to be computed."""

    state: PartState
    costs: Costs = ()
    test_set: FurtherTestSet | None = None

    def merged(self, other: "PartRequest") -> "PartRequest":
        """Merge two arms' requests for one part. A run stores it once, so the request with more repeats decides."""
        larger = max(self, other, key=lambda request: request.state.key.repeats)
        on_validation = self.state.on_validation or other.state.on_validation
        with_scores = self.state.with_scores or other.state.with_scores
        return replace(larger, state=PartState(larger.state.key, on_validation, with_scores))


@dataclass(frozen=True)
class Requester:
    """Makes the requests of one run."""

    model: type[ConceptModel]
    code: OwnCode
    costs: Costs = ()
    names: str = ""
    """The dataset's `names_key`."""
    people: str = ""
    """Its `people_key`."""
    rule: str = ""
    """Its `rule_key`."""

    def key(self, part: Part, repeats: int) -> PartKey:
        names_the_positive_class = bool(self.rule) and part.is_curve
        return PartKey(
            version=part.version_for(self.model),
            code=", ".join(filter(None, dict.fromkeys(map(self.code.key_of, part.own_functions)))),
            repeats=repeats if part.is_random else 0,
            costs=digest(self.costs) if self.costs and part.is_curve else "",
            names=self.names if part.stores_names or names_the_positive_class else "",
            people=self.people if part.reads_people else "",
            rule="" if part.reads_representation else self.rule,
        )

    def request(self, part: Part, repeats: int, with_scores: bool, on_validation: bool = False) -> PartRequest:
        state = PartState(self.key(part, repeats), part.on_validation or on_validation, with_scores and part.has_scores)
        return PartRequest(state, self.costs)

    def requests(
        self, evaluation: EvalConfig, objectives: list[Objective], is_trial: bool, dataset: Dataset | None
    ) -> dict[str, PartRequest]:
        requests = {}
        for_objectives = trial_parts(objectives)
        with_scores = evaluation.predictions and not is_trial
        for part in for_objectives + ([] if is_trial else evaluation.parts() + self._unasked(evaluation, dataset)):
            is_objective = any(part.name == other.name for other in for_objectives)
            on_validation = is_objective or (evaluation.validate_policies and part.is_curve)
            requests[part.name] = self.request(part, evaluation.repeats, with_scores, on_validation)
        return requests

    def test_set_requests(
        self, sets: Mapping[FurtherTestSet, Dataset], evaluation: EvalConfig
    ) -> dict[str, PartRequest]:
        """Return the request for each further test set, given its data."""
        requests = {}
        policies = ",".join(evaluation.under_noise or evaluation.policies)
        for further, dataset in sets.items():
            part = further_set_part(further.name)
            key = replace(self.key(part, evaluation.repeats), further_set=dataset.fingerprint, policies=policies)
            requests[part.name] = PartRequest(PartState(key, with_scores=evaluation.predictions), test_set=further)
        return requests

    def _unasked(self, evaluation: EvalConfig, dataset: Dataset | None) -> list[Part]:
        """Return the parts that the model and the data bring. They add no curve where the study asks for none."""
        parts = data_parts(dataset) if dataset else []
        if not evaluation.policies:
            return parts
        policies = list(map(parse_policy, evaluation.policies))
        parts += model_parts(self.model, {policy.error for policy in policies} - {0})
        names_its_people = any(policy.weighs_answers and policy.has_real_answers for policy in policies)
        return parts if names_its_people or not dataset else parts + people_parts(self.model, dataset)


def parse_objectives(labels: str | Sequence[str]) -> list[Objective]:
    labels = [labels] if isinstance(labels, str) else labels
    if not 1 <= len(labels) <= 2:
        raise UserError("A search takes one objective or two.")
    return [Objective.parse(label, objective_spec) for label in labels]


def search_settings(key: PartKey) -> str:
    """Return what a search's id hashes of its objective's key. A new version of a metric doesn't restart a search."""
    words = [key.code, f"{key.repeats} repeats" if key.repeats else "", f"costs {key.costs}" if key.costs else ""]
    return ", ".join(filter(None, [*words, key.people, key.rule]))


def trial_parts(objectives: Iterable[Objective]) -> list[Part]:
    """Return the parts that a search trial computes, which are only those of its objectives."""
    return [find_part(name) for name in dict.fromkeys(["levels", *(o.metric.part for o in objectives)])]
