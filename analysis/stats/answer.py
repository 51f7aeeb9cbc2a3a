"""A study's answer: which model to take, how good it is, what it misses, and what corrections buy.

The report's first screen and the terminal's last lines both give it. Only validation chooses the model.
"""

import json
import shlex
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import pandas as pd

from analysis.stats.cells import Absent, Cell, Difference, lead_p_value, signed
from analysis.stats.comparison import Comparison
from analysis.stats.models import UNSHUTTABLE_SIDE_CHANNELS
from analysis.stats.people import RealAnswers, gain, real_answers
from analysis.stats.variants import Variant
from cbmcore.config.errors import counted

BINARY_SCORES = {
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "positive_predictive_value": "PPV",
    "negative_predictive_value": "NPV",
    "auroc": "AUROC",
    "positive_average_precision": "Average precision",
}
LEAST_SAMPLES = 5
"""A class or a subgroup with fewer test samples isn't scored."""
_METRIC_NAMES = {"accuracy": "accuracy", "balanced_accuracy": "balanced accuracy", "auroc": "AUROC", "r2": "R²"}
_A_FEW = 4
_MOST_NAMED = 4


def listing(names: list[str]) -> str:
    """Such as `a, b and c`."""
    shown = names if len(names) <= _MOST_NAMED else [*names[: _MOST_NAMED - 1], f"{len(names) - _MOST_NAMED + 1} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def constant_answer(comparison: Comparison) -> str:
    return "always answering the " + ("commonest class" if comparison.is_classification else "mean")


def beats_a_constant(comparison: Comparison, variant: Variant, metric: str, picked_from: int = 1) -> bool | None:
    """Whether it beats always giving one answer, beyond chance. None if that baseline isn't stored.

    `picked_from` is the number of models among which the test split picked it.
    """
    metric = "auroc" if metric == "specificity" else metric  # A constant has all the specificity, and finds no case.
    cell = comparison.cell(variant, metric)
    constant = comparison.cell(variant, f"majority_{metric.removeprefix('corrected_')}")
    if isinstance(cell, Absent) or isinstance(constant, Absent):
        return None
    p_value = lead_p_value(cell, constant)
    if p_value is None:
        return None
    if metric.endswith("r2") and cell.ends[0] <= 0:  # The training mean may be a poor one for the test split.
        return False
    return p_value * picked_from < 0.05


@dataclass(frozen=True)
class Answer:
    """What a comparison says of the config that validation chose."""

    comparison: Comparison
    model: Variant

    @property
    def void(self) -> list[str]:
        """What makes the results meaningless."""
        return list(dict.fromkeys(reason for text in self.comparison.runs.void.dropna() for reason in json.loads(text)))

    @property
    def headline(self) -> str:
        """The metric that says whether a model is of any use. Accuracy can't, where one class is rare."""
        metric = "auroc" if self.comparison.is_binary else "balanced_accuracy"
        return (
            metric if self.comparison.is_unbalanced and metric in self.comparison.metrics else self.comparison.measure
        )

    @cached_property
    def is_useless(self) -> bool:
        return beats_a_constant(self.comparison, self.model, self.headline) is False

    @cached_property
    def rows(self) -> list[Variant]:
        """The chosen config, and then each other arm's best in the order of their selection scores."""
        comparison = self.comparison
        others = [v for v in comparison.ranked if v in comparison.plotted_arms and v.arm != self.model.arm]
        return [self.model, *(variant for variant in others if variant.run_ids != self.model.run_ids)]

    @cached_property
    def runner_up(self) -> Variant | None:
        """The next arm on validation or, in a study of one arm, its next config."""
        same_arm = [] if self.model.is_pooled else self.comparison.ranked
        rivals = [v for v in (*self.rows[1:], *same_arm) if v.is_current and v.run_ids != self.model.run_ids]
        return rivals[0] if rivals else None

    @cached_property
    def control(self) -> Variant | None:
        """The study's linear probe, unless that is the chosen model."""
        if self.model.model == "probe":
            return None
        return next((variant for variant in self.comparison.best_per_model if variant.model == "probe"), None)

    @property
    def verdict(self) -> str:
        if self.void:
            return "These results are void."
        if not self.is_useless:
            return self._margin()
        others = self.comparison.best_per_arm
        if any(beats_a_constant(self.comparison, other, self.headline, len(others)) for other in others):
            constant = constant_answer(self.comparison)
            return f"Validation chose {self.model.label}, which doesn't beat {constant} beyond chance."
        return f"No model beats {constant_answer(self.comparison)} beyond chance."

    def _lead_over(self, rival: Variant) -> Difference | Absent:
        ours, theirs = (self.comparison.cell(variant, self.headline, scale=100) for variant in (self.model, rival))
        return Difference.paired(ours, theirs)

    def _margin(self) -> str:
        """Set the chosen model against the runner-up, on the test split."""
        ours = self.model.label
        lead = self._lead_over(self.runner_up) if self.runner_up else Absent.MISSING
        if self.runner_up is None or isinstance(lead, Absent):
            return f"Validation chose {ours}." if len(self.comparison.variants) > 1 else f"Only {ours} was tried."
        theirs = self.runner_up.label
        margin = f"{signed(lead.mean)} points of test {_METRIC_NAMES[self.headline]}"
        if lead.low is None or lead.high is None or lead.p_value is None:
            needed = "two seeds" if lead.low is None else "each sample's stored score"
            return f"Validation chose {ours} over {theirs}. The margin is {margin}, and judging it takes {needed}."
        margin += f" (95% interval {signed(lead.low)} to {signed(lead.high)})"
        if lead.p_value > 0.05:
            return f"Validation chose {ours}, and on test it ties with the runner-up, {theirs}: {margin}."
        if lead.mean > 0:
            return f"Validation chose {ours}, and on test it beats the runner-up, {theirs}: {margin}."
        return f"Validation chose {ours}, but on test it is behind the runner-up, {theirs}: {margin}."

    def sentences(self) -> list[str]:
        if self.void:
            return self.void
        if self.is_useless:
            return [f"The scores below are those of {self.model.label}, the best on validation.", *self._misses()]
        choice = " ".join(filter(None, [self._by_fold(), self._rivals(), self._better_when_corrected()]))
        said = [choice, self._side_channel(), *self._misses(), *self._broken_promise(), *self._answers()]
        return list(filter(None, said))

    def export_command(self, results: str) -> str:
        """Empty if there is nothing worth exporting."""
        if self.void or self.is_useless or self.model.row["not_applicable"]:
            return ""
        return f"cbmsweep export {shlex.quote(results)} --run {self.model.row['run_id'][:8]} --out model"

    def _broken_promise(self) -> list[str]:
        notes = json.loads(self.model.row["data_notes"])
        return [note.removeprefix("Warning: ") for note in notes if note.startswith("Warning: A sensitivity of")]

    def _by_fold(self) -> str:
        if not self.model.is_chosen_by_fold:
            return ""
        return "It wins most folds on validation. Its scores are those of each fold's winner."

    def _rivals(self) -> str:
        """Name the arms beside the runner-up that the test split doesn't put behind it."""
        level = []
        ahead = []
        for rival in self.rows[1:]:
            lead = self._lead_over(rival)
            if rival is self.runner_up or isinstance(lead, Absent) or lead.p_value is None:
                continue
            if lead.p_value <= 0.05 and lead.mean < 0:
                ahead.append(rival.label)
            elif lead.p_value > 0.05 and beats_a_constant(self.comparison, rival, self.headline) is not False:
                level.append(rival.label)
        parts = [f"not significantly different from {listing(level)}"] if level else []
        parts += [f"significantly behind {listing(ahead)}"] if ahead else []
        return f"Without corrections, {self.model.label} is {', and '.join(parts)}." if parts else ""

    def _better_when_corrected(self) -> str:
        """Say so if a few answers put another arm clearly ahead, be they people's or a perfect expert's."""
        comparison = self.comparison
        experts = {"from people": {variant: self.policy_of(variant) for variant in self.rows}} if self.people else {}
        experts["from a perfect expert"] = {variant: comparison.policy_for(variant) for variant in self.rows}
        counts = dict.fromkeys([self.few, 1])
        for (source, policies), count in product(experts.items(), counts):
            points = {v: comparison.point_of_curve(v, policy, count) for v, policy in policies.items() if policy}
            cells = {variant: cell for variant, cell in points.items() if isinstance(cell, Cell)}
            if self.model not in cells:
                continue
            best = max(cells, key=lambda variant: cells[variant].mean)
            lead = Difference.paired(cells[best], cells[self.model])
            if isinstance(lead, Absent) or lead.p_value is None or lead.mean <= 0:
                continue
            if lead.p_value * (len(cells) - 1) * len(counts) < 0.05:  # It was picked as the best of that many.
                return (
                    f"After {counted(count, 'answer')} {source}, {best.label} is clearly better: its "
                    f"{_METRIC_NAMES[comparison.measure]} is {cells[best].plain}, against {cells[self.model].plain}."
                )
        return ""

    def _side_channel(self) -> str:
        """Say so if the class can depend on more than the concepts."""
        label = self.model.label
        if self.model.model in UNSHUTTABLE_SIDE_CHANNELS:
            return f"{label} has a side channel around its concepts, which can't be shut."
        shut, opened = (self.comparison.cell(self.model, f"{state}_accuracy") for state in ("shut", "open"))
        if not self.model.config.get("model.side_channel") or isinstance(shut, Absent) or isinstance(opened, Absent):
            return ""
        added = Difference.paired(opened, shut)
        is_significant = isinstance(added, Difference) and added.p_value is not None and added.p_value < 0.05
        if opened.mean > shut.mean and (is_significant or opened.mean - shut.mean >= 1):
            return f"{label} leans on a side channel around its concepts: with that shut, its accuracy is {shut.plain}."
        return f"{label} has a side channel, but hardly needs it: with that shut, its accuracy is {shut.plain}."

    def _misses(self) -> list[str]:
        comparison = self.comparison
        model = self.model
        rows = comparison.rows("breakdowns", model, "imbalance").query(
            "split == 'test' and by == 'class' and metric == 'recall'"
        )
        share = 1 if model.is_pooled and "data.folds" in model.config else len(model.run_ids)  # Folds add up.
        rows = rows.assign(name=rows.name.astype(str), found=rows.value * rows.samples)
        classes = rows.groupby("name")[["found", "samples"]].sum() / share
        misses = comparison.cell(model, "misses")
        alarms = comparison.cell(model, "false_alarms")
        positive = model.row["positive"]
        if isinstance(misses, Cell) and isinstance(alarms, Cell) and positive in classes.index:
            cases = classes.samples[positive]
            default = "" if model.config.get("data.positive") else " (the rarer class)"
            return [
                f"At a threshold set on validation, it misses {sum(misses.values.values()) / share:.0f} of {cases:.0f} "
                f"“{positive}”{default}, with {sum(alarms.values.values()) / share:.0f} false alarms among "
                f"{classes.samples.sum() - cases:.0f} others."
            ]
        classes = classes[classes.samples >= LEAST_SAMPLES]
        if classes.empty:
            return []
        name = (classes.found / classes.samples).idxmin()
        found, samples = classes.loc[name]
        return [f"Its weakest class is “{name}”: it misses {samples - found:.0f} of {samples:.0f}."]

    @cached_property
    def people(self) -> RealAnswers | None:
        """The most real answers that the chosen model was measured on, or None for only the labels."""
        people = real_answers(self.comparison)
        return people if people and len(self._curve(self.model, people.weighed.label)) else None

    @property
    def few(self) -> int:
        """The number of answers that the first screen speaks of."""
        return min(_A_FEW, self.model.levels[-1])

    def policy_of(self, variant: Variant) -> str | None:
        """The policy by which a model gets those answers."""
        return self.people.weighed.label if self.people else self.comparison.policy_for(variant)

    def curve(self, variant: Variant) -> pd.Series:
        """Its mean test score in percent after each number of those answers. Empty if it has no such curve."""
        return self._curve(variant, self.policy_of(variant))

    def _curve(self, variant: Variant, policy: str | None) -> pd.Series:
        curves = self.comparison.curves(variant, policy, column=self.curve_metric) if policy else pd.DataFrame()
        return 100 * curves.mean(axis=1).dropna()

    @property
    def curve_metric(self) -> str:
        return "balanced_accuracy" if self.comparison.is_unbalanced else self.comparison.measure

    @property
    def curve_name(self) -> str:
        return _METRIC_NAMES[self.curve_metric]

    def _answers(self) -> list[str]:
        if self.people:
            said = [self._real_answers(self.people), self._at_the_threshold(), self._comparisons(self.people)]
        else:
            comparisons = f"{self._beside_the_control()} {self._weighed_labels()}".strip()
            said = [self._perfect_expert(), self._at_the_threshold(), comparisons]
        return list(filter(None, said))

    def _beside_the_control(self) -> str:
        """Say what the same person's answers give the linear probe."""
        curve = self.curve(self.control) if self.control else pd.Series()
        if curve.empty:
            return ""
        few = min(self.few, curve.index[-1])
        return (
            f"The control, a linear probe with no concepts, goes from {curve[0]:.1f}% to {curve[few]:.1f}% with {few}."
        )

    def _weighed_labels(self) -> str:
        """Set the chosen model beside the control, with both asking and weighing in the same way."""
        curves = [self._curve(variant, "interview") for variant in (self.model, self.control) if variant]
        if len(curves) < 2 or not all(map(len, curves)):
            return ""
        few = min(_A_FEW, *(curve.index[-1] for curve in curves))
        ours, control = (curve[few] for curve in curves)
        return (
            f"An export doesn't take answers as facts, but weighs them. After {few}, {self.model.label} then has "
            f"{ours:.1f}%, and the control {control:.1f}%."
        )

    def _at_the_threshold(self) -> str:
        """For two classes, what all of those answers do to the two kinds of error."""
        policy = self.policy_of(self.model)
        if not self.comparison.is_binary or policy is None:
            return ""
        ends = []
        for name in ("sensitivity", "specificity"):
            curve = 100 * self.comparison.curves(self.model, policy, column=name).mean(axis=1).dropna()
            ends += [f"{name} from {curve.iloc[0]:.0f}% to {curve.iloc[-1]:.0f}%"] if len(curve) else []
        return f"At the same threshold, they take {' and '.join(ends)}." if ends else ""

    def _real_answers(self, people: RealAnswers) -> str:
        curve = self.curve(self.model)
        sentence = f"With {people.name}, its {self.curve_name} goes from {_along(curve)}."
        few = min(_A_FEW, curve.index[-1])
        change = gain(self.comparison, self.model, people.weighed.label, few)
        if (
            isinstance(change, Difference)
            and change.p_value is not None
            and self.curve_metric == self.comparison.measure
        ):
            kind = "gain" if change.mean > 0 else "loss"
            sentence += f" The {kind} after {few} is {'' if change.p_value < 0.05 else 'not '}significant."
        return sentence

    def _comparisons(self, people: RealAnswers) -> str:
        """Set the weighed answers beside the control, the same answers as facts, and the perfect expert."""
        few = self.few
        sentences = [self._beside_the_control()]
        as_facts = self._curve(self.model, people.as_facts.label if people.as_facts else None)
        if len(as_facts):
            sentences.append(f"Taken as facts, {few} such answers give {self.model.label} {as_facts[few]:.1f}%.")
        perfect = self._curve(self.model, self.comparison.policy_for(self.model))
        if len(perfect):
            sentences.append(f"A perfect expert, who reads out the labels, gives it {perfect[few]:.1f}% with {few}.")
        return " ".join(filter(None, sentences))

    def _perfect_expert(self) -> str:
        curve = self.curve(self.model)
        name = self.curve_name
        if self.model.no_concepts and (curve.empty or self.model.row["known_concepts"] == 0):
            return f"Corrected scores are n/a: {self.model.no_concepts}."
        if curve.empty:
            ends = [
                self.comparison.mean(self.model, f"{prefix}{self.comparison.measure}") for prefix in ("", "corrected_")
            ]
            curve = pd.Series(ends, [0, self.model.levels[-1]])
            name = "accuracy" if self.comparison.is_classification else "R²"
        verb = "Corrections make it worse: they take" if curve.iloc[-1] <= curve[0] - 1 else "Corrections take"
        sentence = f"{verb} {name} from {_along(curve)}."
        sentence += " A perfect expert made them, so for real people that is an upper bound."
        known = self.model.row["known_concepts"]
        if pd.notna(known) and known < 0.995:
            sentence += f" Only known concepts count: {known:.0%} of them."
        return sentence


def _along(curve: pd.Series) -> str:
    """Such as `90.0% to 92.0% with 1, 94.0% with 4 and 95.0% with all 8`."""
    total = curve.index[-1]
    steps = [f"{curve[k]:.1f}% with {k}" for k in (1, _A_FEW) if k in curve.index[:-1]]
    return f"{curve[0]:.1f}% to {listing([*steps, f'{curve[total]:.1f}% with all {total}'])}"


def answer_of(comparison: Comparison) -> Answer | None:
    return Answer(comparison, comparison.choice) if comparison.choice else None
