"""Checking a study's objectives, policies and metrics against its models and data, before anything is trained."""

from collections import defaultdict

from cbmcore.config.errors import UserError
from cbmcore.data.dataset import Dataset
from cbmcore.evaluation.costs import check_costs, read_costs
from cbmcore.evaluation.curves.policy_check import check_policy
from cbmcore.evaluation.evaluator import EvalConfig
from cbmcore.evaluation.needs import Need, unmet_needs
from cbmcore.evaluation.part import Part
from cbmcore.training.config import RunConfig
from sweeps.engine.planning.arms import ArmPlan
from sweeps.engine.planning.parts import trial_parts


def unmet_by(config: RunConfig, dataset: Dataset) -> dict[str, str]:
    return unmet_needs(dataset, dataset.concepts, config.model_type, config.model)


def check_objectives(arm: ArmPlan, config: RunConfig, dataset: Dataset) -> None:
    for objective in arm.objectives:
        for need, reason in unmet_by(config, dataset).items():
            if need in objective.metric.needs:
                raise UserError(
                    f"The arm {arm.name} can't be searched on {objective.metric.name}: {reason}. "
                    "Choose another --objective."
                )
        if objective.metric.name == "specificity" and dataset.wanted_sensitivity is None:
            raise UserError(
                "Specificity is chosen at a wanted sensitivity. Add one, such as --set data.sensitivity=0.9."
            )


class EvaluationChecks:
    """Finds the policies and metrics that don't suit an arm, and tries the user's own policies."""

    def __init__(self) -> None:
        self._checked: set[object] = set()
        self._warnings: list[str] = []
        self._left_out: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        """The arms, by the policy or metric that doesn't suit them and the reason."""

    def check(self, arm: ArmPlan, evaluation: EvalConfig, config: RunConfig, dataset: Dataset) -> None:
        unmet = unmet_by(config, dataset)
        case = (arm.name, evaluation, config.model_type, dataset, *unmet)
        if case in self._checked:
            return
        self._checked.add(case)
        check_costs(read_costs(evaluation.costs), dataset.concepts + dataset.nuisances)
        for part in evaluation.parts() + trial_parts(arm.objectives):
            for need, what in _OF_THE_DATA.items():
                if need in part.needs and need in unmet:
                    raise UserError(f"{_name(part)} needs {what}.")
            reasons = [unmet[need] for need in part.needs if need in unmet]
            is_asked_for = part.is_curve or (part.name in evaluation.metrics and part.name not in _BY_DEFAULT)
            if reasons and is_asked_for and Need.CONCEPTS not in unmet:
                self._left_out[_name(part), reasons[0]][config.model.name if arm.arm.task else arm.name] = None
            elif not reasons and part.own_functions and part.metrics[0].policy:
                warning = check_policy(part.metrics[0].policy, config, dataset)
                if warning:
                    self._warnings.append(warning)

    @property
    def notes(self) -> list[str]:
        left_out = self._left_out.items()
        return self._warnings + [f"{name} is left out for {', '.join(arms)}: {why}." for (name, why), arms in left_out]


_OF_THE_DATA = {
    Need.SECOND_LABELS: "a second labelling: give `second_labelling` in a description, or a column `rater`",
    Need.ANSWER_RATES: "the rates at which people say yes: give `answer_rates` in a description",
}
_BY_DEFAULT = EvalConfig.model_fields["metrics"].default


def _name(part: Part) -> str:
    return part.metrics[0].policy.label if part.metrics and part.metrics[0].policy else part.name
