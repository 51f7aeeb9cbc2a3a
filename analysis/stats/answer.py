"""A study's answer: which model to take, how good it is, what it misses, and what corrections buy.

The report's first screen and the terminal's last lines both give it. Only validation chooses the model.
"""

import json
import shlex
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from analysis.stats.cells import Absent, Cell, Difference, lead_p_value
from analysis.stats.comparison import Comparison
from analysis.stats.people import RealAnswers, gain, real_answers
from analysis.stats.variants import Variant
from cbmcore.store.specs import comparator_metric, comparators_in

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
_BASELINES = {"majority": "Commonest class", "probe": "Linear probe", "concepts": "True concepts"}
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

    @property
    def verdict(self) -> str:
        if self.void:
            return "These results are void."
        if not self.is_useless:
            is_tested = beats_a_constant(self.comparison, self.model, self.headline)
            return f"{'Take' if is_tested else 'Validation chose'} {self.model.label}."
        others = self.comparison.best_per_arm
        if any(beats_a_constant(self.comparison, other, self.headline, len(others)) for other in others):
            constant = constant_answer(self.comparison)
            return f"Validation chose {self.model.label}, which doesn't beat {constant} beyond chance."
        return f"No model beats {constant_answer(self.comparison)} beyond chance."

    def sentences(self) -> list[str]:
        if self.void:
            return self.void
        if self.is_useless:
            return [f"The scores below are those of {self.model.label}, the best on validation.", *self._misses()]
        choice = " ".join(filter(None, [self._reason(), self._rivals()]))
        return [choice, *self._misses(), *self._broken_promise(), *self._answers()]

    def export_command(self, results: str) -> str:
        """Empty if there is nothing worth exporting."""
        if self.void or self.is_useless or self.model.row["not_applicable"]:
            return ""
        return f"cbmsweep export {shlex.quote(results)} --run {self.model.row['run_id'][:8]} --out model"

    def _broken_promise(self) -> list[str]:
        notes = json.loads(self.model.row["data_notes"])
        return [note.removeprefix("Warning: ") for note in notes if note.startswith("Warning: A sensitivity of")]

    def _reason(self) -> str:
        count = sum(not variant.is_chosen_by_fold for variant in self.comparison.variants)
        if self.model.is_chosen_by_fold:
            return "It wins most folds on validation. The scores are those of each fold's winner."
        return f"It is the best of {count} on validation." if count > 1 else "It is the only one that was tried."

    def _rivals(self) -> str:
        ours = self.comparison.cell(self.model, self.headline)
        level = []
        ahead = []
        for rival in self.comparison.best_per_model:
            lead = Difference.paired(ours, self.comparison.cell(rival, self.headline))
            if rival.model == self.model.model or isinstance(lead, Absent):
                continue
            if beats_a_constant(self.comparison, rival, self.headline) is False:
                continue
            if lead.p_value is None or lead.p_value > 0.05:
                level.append(rival.model)
            elif lead.mean < 0:
                ahead.append(rival.model)
        parts = [f"test can't tell it from {listing(level)}"] if level else []
        parts += [f"{listing(ahead)} did better on test"] if ahead else []
        return f"Without corrections, {'; '.join(parts)}." if parts else ""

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

    def curve(self, variant: Variant) -> pd.Series:
        """Its mean test score in percent after each number of those answers. Empty if it has no such curve."""
        return self._curve(variant, self.people.weighed.label if self.people else self.comparison.policy_for(variant))

    def _curve(self, variant: Variant, policy: str | None) -> pd.Series:
        curves = self.comparison.curves(variant, policy, column=self.curve_metric) if policy else pd.DataFrame()
        return 100 * curves.mean(axis=1).dropna()

    @property
    def curve_metric(self) -> str:
        return "balanced_accuracy" if self.comparison.is_unbalanced else self.comparison.measure

    @property
    def curve_name(self) -> str:
        return {"r2": "R²"}.get(self.curve_metric, self.curve_metric.replace("_", " "))

    def _answers(self) -> list[str]:
        if self.people:
            said = [self._real_answers(self.people), self._at_the_threshold(), self._comparisons(self.people)]
        else:
            said = [self._perfect_expert(), self._at_the_threshold(), self._weighed_labels()]
        return list(filter(None, said))

    def _weighed_labels(self) -> str:
        """Set the chosen model beside the control, with both asking and weighing in the same way."""
        probes = [v for v in self.comparison.best_per_model if v.model == "probe" != self.model.model]
        curves = [self._curve(variant, "interview") for variant in (self.model, *probes[:1])]
        if len(curves) < 2 or not all(map(len, curves)):
            return ""
        few = min(_A_FEW, *(curve.index[-1] for curve in curves))
        ours, control = (curve[few] for curve in curves)
        return (
            f"Weighed as its export does, {few} answers give {ours:.1f}%, and {control:.1f}% with a mere linear probe."
        )

    def _at_the_threshold(self) -> str:
        """For two classes, what all of those answers do to the two kinds of error."""
        policy = self.people.weighed.label if self.people else self.comparison.policy_for(self.model)
        if not self.comparison.is_binary or policy is None:
            return ""
        ends = []
        for name in ("sensitivity", "specificity"):
            curve = 100 * self.comparison.curves(self.model, policy, column=name).mean(axis=1).dropna()
            ends += [f"{name} from {curve.iloc[0]:.0f}% to {curve.iloc[-1]:.0f}%"] if len(curve) else []
        return f"At the same threshold, they take {' and '.join(ends)}." if ends else ""

    def _real_answers(self, people: RealAnswers) -> str:
        curve = self.curve(self.model)
        sentence = f"With {people.name}, {self.curve_name} goes from {_along(curve)}."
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
        few = min(_A_FEW, self.model.levels[-1])
        probes = [v for v in self.comparison.best_per_model if v.model == "probe" != self.model.model]
        sentences = []
        for control in filter(len, map(self.curve, probes)):
            sentences.append(
                f"A linear probe with no concepts goes from {control[0]:.1f}% to {control[few]:.1f}% with {few}."
            )
        as_facts = self._curve(self.model, people.as_facts.label if people.as_facts else None)
        if len(as_facts):
            sentences.append(f"Taken as facts, {few} of these people's answers give {as_facts[few]:.1f}%.")
        perfect = self._curve(self.model, self.comparison.policy_for(self.model))
        if len(perfect):
            sentences.append(f"A perfect expert, who reads out the labels, gives {perfect[few]:.1f}% with {few}.")
        return " ".join(sentences)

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
        sentence = f"{verb} {name} from {_along(curve)}. That is a perfect expert's upper bound."
        known = self.model.row["known_concepts"]
        if pd.notna(known) and known < 0.995:
            sentence += f" Only known concepts count: {known:.0%} of them."
        return sentence

    def scores(self) -> pd.DataFrame:
        """The model's row, and one for each baseline."""
        comparison = self.comparison
        columns = {"r2": "R²"}
        if comparison.is_classification:
            columns = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy"}
            columns |= {"weighted_kappa": "Weighted kappa"}
            columns = BINARY_SCORES if "sensitivity" in comparison.metrics else columns
        baselines = _BASELINES | ({} if comparison.is_classification else {"majority": "The mean"})
        rows = []
        labels = {"": self.model.label} | {
            comparator_metric(name, ""): name for name in comparators_in(comparison.metrics)
        }
        for prefix, label in (labels | {f"{name}_": text for name, text in baselines.items()}).items():
            cells = {
                f"{title} (%)": comparison.cell(self.model, prefix + metric, scale=100, digits=1, shows_interval=True)
                for metric, title in columns.items()
                if metric in comparison.metrics
            }
            if any(isinstance(cell, Cell) for cell in cells.values()):
                rows.append({"Model": label} | {k: v if isinstance(v, Cell) else "n/a" for k, v in cells.items()})
        return pd.DataFrame(rows, dtype=object)


def _along(curve: pd.Series) -> str:
    """Such as `90.0% to 92.0% with 1, 94.0% with 4 and 95.0% with all 8`."""
    total = curve.index[-1]
    steps = [f"{curve[k]:.1f}% with {k}" for k in (1, _A_FEW) if k in curve.index[:-1]]
    return f"{curve[0]:.1f}% to {listing([*steps, f'{curve[total]:.1f}% with all {total}'])}"


def answer_of(comparison: Comparison) -> Answer | None:
    return Answer(comparison, comparison.choice) if comparison.choice else None
