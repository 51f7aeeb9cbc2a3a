"""Every part and metric by name: the built-in ones, and those that a user registers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import get_args

from cbmcore.config.errors import UserError, unknown
from cbmcore.config.registry import Registry
from cbmcore.data.dataset import Dataset
from cbmcore.evaluation.curves.best_policy import BEST_POLICY
from cbmcore.evaluation.curves.corrections import AREA_PREFIX, AREA_SCORE, PART_PREFIX, policy_part
from cbmcore.evaluation.curves.questions import QUESTIONS
from cbmcore.evaluation.curves.stopping_rule import STOPPING_RULE
from cbmcore.evaluation.further_sets import TEST_SET_PREFIX, further_set_part
from cbmcore.evaluation.metrics.anec import ANEC
from cbmcore.evaluation.metrics.baselines import BASELINES
from cbmcore.evaluation.metrics.bypass import BYPASS
from cbmcore.evaluation.metrics.calibration import CALIBRATION
from cbmcore.evaluation.metrics.comparators import COMPARATORS
from cbmcore.evaluation.metrics.deletion import DELETION
from cbmcore.evaluation.metrics.imbalance import IMBALANCE
from cbmcore.evaluation.metrics.leakage import AUTHORS_URR, LEAKAGE
from cbmcore.evaluation.metrics.niching import NIS
from cbmcore.evaluation.metrics.operating_point import OPERATING_POINT
from cbmcore.evaluation.metrics.ordered_classes import ORDERED_CLASSES
from cbmcore.evaluation.metrics.shared_information import CTL, ICL
from cbmcore.evaluation.metrics.side_channel import SIDE_CHANNEL
from cbmcore.evaluation.metrics.task import BALANCED_SCORE, CORRECTION_SCORE, FULL_SCORE, LEVELS
from cbmcore.evaluation.needs import checked_needs
from cbmcore.evaluation.outputs.concept_order import ORDERING
from cbmcore.evaluation.outputs.details import DETAILS
from cbmcore.evaluation.outputs.mistakes import MISTAKES
from cbmcore.evaluation.outputs.pictures import PICTURES
from cbmcore.evaluation.outputs.predictions import PREDICTIONS
from cbmcore.evaluation.part import Context, Measurement, Part
from cbmcore.evaluation.policies.information import INFORMATION
from cbmcore.evaluation.policies.policy import PREFIX, parse_policy
from cbmcore.models.probe import Probe
from cbmcore.models.protocol import ConceptModel
from cbmcore.store.specs import MetricSpec, Unit
from cbmcore.training.observed import Observed

_PARTS = (
    LEVELS,
    FULL_SCORE,
    CORRECTION_SCORE,
    BALANCED_SCORE,
    AREA_SCORE,
    IMBALANCE,
    OPERATING_POINT,
    COMPARATORS,
    ORDERED_CLASSES,
    BASELINES,
    DETAILS,
    QUESTIONS,
    BEST_POLICY,
    SIDE_CHANNEL,
    PREDICTIONS,
    MISTAKES,
    CALIBRATION,
    *LEAKAGE,
    AUTHORS_URR,
    BYPASS,
    NIS,
    CTL,
    ICL,
    ANEC,
    DELETION,
    STOPPING_RULE,
    ORDERING,
    *PICTURES,
)
BUILT_IN = {part.name: part for part in _PARTS}
_SPECS = {spec.name: spec for part in (*BUILT_IN.values(), policy_part(PREFIX)) for spec in part.metrics}

# A user's metric hides a built-in one of its name, so that a name which a later release takes breaks no study. These
# are the exceptions, since the report is built on them.
_RESERVED_PARTS = {LEVELS.name, CALIBRATION.name, *(part.name for part in LEAKAGE)}
_RESERVED_METRICS = {spec.name for spec in LEVELS.metrics}

MetricFunction = Callable[[Observed, Callable[[str], Observed]], dict[str, float]]


@dataclass(frozen=True)
class OwnMetric:
    """A user's function, and what they said of its values."""

    function: MetricFunction
    spec: MetricSpec

    def part(self) -> Part:
        return Part(self.spec.part, self._compute, (self.spec,), self.spec.needs, own_functions=(self.function,))

    def _compute(self, seen: Observed, context: Context) -> Iterator[Measurement]:
        for name, value in self.function(seen, context.observe).items():
            yield Measurement(_unreserved(name), len(seen.order), float(value))


def _unreserved(name: str) -> str:
    return f"own_{name}" if name in _RESERVED_METRICS else name


METRICS = Registry[OwnMetric]("metric", is_own=lambda entry: True)


def register_metric(
    name: str,
    *,
    higher_is_better: bool = True,
    unit: Unit = "number",
    each_epoch: bool = False,
    needs: Iterable[str] = (),
) -> Callable[[MetricFunction], MetricFunction]:
    """Make a function available in `eval.metrics`, and as an objective.

    The function takes the `Observed` split to score and a function that gives `"train"` or `"val"`. It returns
    values by name, with NaN for "not applicable". To be an objective, one value must be called `name`.

    Args:
        name: What `eval.metrics` and `--objective` call it.
        higher_is_better: The direction in which a search moves it.
        unit: `"fraction"` is shown in percent, and `"number"` as it is.
        each_epoch: As an objective, also measure it during training, so that poor trials are pruned.
        needs: It is skipped for a model or dataset that lacks one of these: `"classes"`, `"continuous_target"`,
            `"concepts"`, `"concept_codes"`, `"discrete_concepts"`, `"continuous_concepts"`, `"task_nuisances"`,
            `"unrelated_nuisances"`, `"second_labels"`, `"linear_head"`, `"learned_policy"`, `"scalar_codes"`,
            `"two_classes"`, `"answer_chances"`, `"answer_rates"`.

    Examples:
        >>> @cbmcore.register_metric("accuracy_top2", unit="fraction", needs=["classes"])
        ... def accuracy_top2(seen, observe):
        ...     best_two = seen.output().topk(2).indices
        ...     return {"accuracy_top2": (best_two == seen.truth.target[:, None]).any(1).float().mean()}
        >>> run = cbmcore.train({"data.name": "table", "model.name": "cbm"}, "table.csv")
        >>> values = cbmcore.evaluate(run, metrics=["accuracy_top2"])
        >>> values["accuracy_top2", 8] > values["accuracy", 8]
        True
    """
    if name in _RESERVED_PARTS:
        raise UserError(f"'{name}' is a built-in metric. Give yours another name.")
    if unit not in get_args(Unit):
        raise unknown("unit", unit, get_args(Unit))
    spec = MetricSpec(
        name=_unreserved(name),
        part=name,
        unit=unit,
        higher_is_better=higher_is_better,
        each_epoch=each_epoch,
        needs=checked_needs(needs),
        built_in=False,
    )

    def add(function: MetricFunction) -> MetricFunction:
        METRICS.register(name)(OwnMetric(function, spec))
        return function

    return add


def find_part(name: str) -> Part:
    if name in METRICS.entries:
        return METRICS[name].part()
    if name.startswith(PART_PREFIX):
        return policy_part(parse_policy(name.removeprefix(PART_PREFIX)))
    if name.startswith(TEST_SET_PREFIX):
        return further_set_part(name.removeprefix(TEST_SET_PREFIX))
    if name not in BUILT_IN:
        raise unknown("metric", name, [*METRICS.entries, *BUILT_IN, *_SPECS, "leakage"])
    return BUILT_IN[name]


def find_metric(name: str) -> MetricSpec | None:
    for metric in METRICS.entries.values():
        if name == metric.spec.name:
            return metric.spec
    if name.startswith(AREA_PREFIX):
        return policy_part(parse_policy(name.removeprefix(AREA_PREFIX))).metrics[0]
    return _SPECS.get(name)


def parts_for(name: str) -> tuple[Part, ...]:
    """Return the parts that an entry of `eval.metrics` names: a part, a metric's part, or the four of `leakage`."""
    if name == "leakage":
        return LEAKAGE
    spec = None if name in METRICS.entries else find_metric(name)
    return (find_part(spec.part if spec else name),)


def model_parts(model: type[ConceptModel], expert_errors: Iterable[float]) -> list[Part]:
    """Return the parts that a model gets for its optional methods, or for being the control of those that have them."""
    experts = ["", *(f":error={error:g}" for error in sorted(expert_errors))]
    parts = []
    if model.offers("answer_chances"):
        parts += [*(policy_part(parse_policy(INFORMATION.label + expert)) for expert in experts), QUESTIONS]
    if issubclass(model, Probe):
        parts += [policy_part(parse_policy(f"counted{expert}")) for expert in experts]
    if model.offers("side_channel_output"):
        parts.append(SIDE_CHANNEL)
    return parts


def data_parts(dataset: Dataset) -> list[Part]:
    """The parts that a run gets because its data has comparators, or classes in an order."""
    parts = []
    if dataset.comparators:
        parts.append(COMPARATORS)
    if dataset.class_order:
        parts.append(ORDERED_CLASSES)
    return parts


def people_parts(model: type[ConceptModel], dataset: Dataset) -> list[Part]:
    """Return the curves on the most real answers that the data has: weighed, and for comparison taken as facts."""
    people = "second" if dataset.has_recorded_test_answers else "rates"
    if not dataset.is_classification or (people == "rates" and dataset.answer_rates is None):
        return []
    labels = ["interview", f"interview:{people}"]
    if not model.no_concepts:
        labels.append(f"confidence:{people}")
    return [policy_part(parse_policy(label)) for label in labels]


def spec_in(part: Part, metric: str) -> MetricSpec:
    """Return a metric's spec. All values of a user's function share the spec that it was registered with."""
    for spec in part.metrics:
        if spec.name == metric:
            return spec
    return replace(part.metrics[0], name=metric)


def objective_spec(name: str) -> MetricSpec:
    spec = find_metric(name)
    if spec is None or not spec.is_objective:
        built_in = [spec.name for spec in _SPECS.values() if spec.is_objective]
        raise unknown("objective", name, [*METRICS.entries, *built_in])
    return spec
