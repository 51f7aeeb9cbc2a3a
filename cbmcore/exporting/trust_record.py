"""What a run's weights and an export keep of how answers are weighed, and how that is put to a user."""

from dataclasses import asdict, dataclass
from typing import Any, Self

import torch
from torch import Tensor

from cbmcore.data.dataset import Variable
from cbmcore.evaluation.experts.answer_model import AnswerModel, AnswerSource
from cbmcore.evaluation.experts.interview import Trust
from cbmcore.evaluation.experts.trust import LEAST_SAMPLES, StoppingCounts
from cbmcore.training.config import within

_PEOPLE = {
    AnswerSource.RECORDED: "the recorded answers",
    AnswerSource.RATES: "the data's answer rates",
    AnswerSource.CLASS_TABLE: "a cautious guess at how people answer, since the data has one row of concepts a class",
    AnswerSource.LABELS: "the labels, which are one person's answers",
}


@dataclass(frozen=True)
class FittedTrust:
    """How one head weighs answers, and what that gave on samples that it hadn't trained on."""

    answer_model: AnswerModel
    source: AnswerSource
    real_samples: int
    """How many of those samples had a real person's answers."""
    trust: Trust
    stops: StoppingCounts

    def to_tensors(self) -> dict[str, Tensor]:
        facts = [list(AnswerSource).index(self.source), self.answer_model.is_per_sample, self.real_samples]
        return {
            "facts": torch.tensor(facts),
            "trust": torch.tensor([self.trust.weight, self.trust.decay], dtype=torch.double),
            "stops": torch.stack(self.stops),
        } | {f"model.{name}": tensor for name, tensor in self.answer_model.state_dict().items()}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor], concepts: tuple[Variable, ...]) -> Self:
        source, is_per_sample, real_samples = tensors["facts"].tolist()
        answer_model = AnswerModel(concepts, len(tensors["model.table"]), bool(is_per_sample))
        answer_model.load_state_dict(within(tensors, "model"))
        trust = Trust(*tensors["trust"].tolist())
        return cls(
            answer_model, list(AnswerSource)[source], real_samples, trust, StoppingCounts(*tensors["stops"].cpu())
        )

    def description(self, target_accuracy: float) -> dict[str, Any]:
        """Return the entry `answers` of an export's `model.json`."""
        return asdict(self.trust) | {
            "source": self.source.value,
            "real_samples": self.real_samples,
            "target_accuracy": target_accuracy,
            "confidence": self.stops.confidence_for(target_accuracy),
            "best_accuracy": self.stops.best_accuracy,
        }


def trust_sentences(answers: dict[str, Any] | None) -> list[str]:
    """Say how an export takes answers, from its description's entry `answers`."""
    if answers is None:
        return ["It takes a person's answers as facts. A wrong one can mislead it."]
    source = AnswerSource(answers["source"])
    samples = answers["real_samples"]
    sentences = [f"It weighs a person's answers by {_PEOPLE[source]}."]
    if samples >= LEAST_SAMPLES:
        sentences.append(f"Their weight, {answers['weight']:g}, was fitted on {samples:,} samples.")
    elif source != AnswerSource.RATES:
        sentences.append(
            f"Their weight is the cautious default. Fitting it takes answers on {LEAST_SAMPLES} samples that the model "
            f"hasn't trained on, and there were {samples}. `cbmsweep export --answers TABLE` takes your own."
        )
    if not answers["weight"]:
        sentences.append("So answers don't change its class, since they didn't help there.")
    return sentences + list(filter(None, [out_of_reach(answers)]))


def out_of_reach(answers: dict[str, Any] | None) -> str:
    """Say that the target accuracy can't be reached with the people assumed. Empty if it can."""
    if answers is None or (answers["best_accuracy"] >= answers["target_accuracy"] and answers["confidence"]):
        return ""
    target, best = (100 * answers[key] for key in ("target_accuracy", "best_accuracy"))
    if answers["confidence"]:
        return (
            f"The target of {target:g}% can't be reached on every case: with these people's answers, {best:.1f}% were "
            "right. It is sure only of the cases that do reach it."
        )
    return (
        f"The target of {target:g}% can't be reached: with these people's answers, {best:.1f}% were right, and too few "
        "cases were safer than that. It never says that it is sure enough."
    )
