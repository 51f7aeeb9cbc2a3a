"""An export as one torch module, from prepared inputs and corrections to concepts and classes."""

from typing import Any

import torch
from torch import Tensor, nn

from cbmcore.data.clip import PhraseScorer
from cbmcore.evaluation.experts.interview import AnswerWeighing
from cbmcore.evaluation.experts.temperature import Calibration
from cbmcore.exporting.answering import Answering, Decision, FactAnswering, WeighedAnswering
from cbmcore.exporting.exporter import Export
from cbmcore.exporting.familiarity import Familiarity
from cbmcore.exporting.trust_record import FittedTrust
from cbmcore.models.encoders.joined_encoders import PRESENT, input_key
from cbmcore.runtime.device import autocast, precision_on
from cbmcore.training.config import within
from cbmcore.training.decision_rule import DecisionRule
from cbmcore.training.network import Blueprint, Network

Prepared = Tensor | dict[str, Tensor]
"""A batch of inputs as `model.onnx` takes it. Several inputs for each case go by name."""
# In standard deviations of the training values.
_ABSURD_FEATURE = 1000
_ABSURD_ANSWER = 20


class Deployed(nn.Module):
    """The network with its frozen backbone, its calibration, its operating point and its doubt."""

    def __init__(self, export: Export, device: torch.device, precision: str | None = None) -> None:
        super().__init__()
        self.description: dict[str, Any] = export.description
        precision = precision or precision_on(device, self.description["precision"])
        self.blueprint = Blueprint.from_json(self.description | {"precision": precision})
        self.rules = self._decision_rules()
        """For two classes, by level."""
        self.network = Network(self.blueprint, load_weights=False)
        self.network.load_state_dict(within(export.tensors, "network"))
        self.frozen: nn.Module | None = None
        if self.blueprint.backbone.frozen and self.blueprint.reads != "features":
            clip = self.description["clip"]
            if clip:
                self.frozen = PhraseScorer(clip, self.blueprint.side_inputs)
            else:
                self.frozen = self.blueprint.build_frozen(load_weights=False)
            self.frozen.load_state_dict(within(export.tensors, "frozen"))
        fitted = {name: tensor.to(device) for name, tensor in within(export.tensors, "familiarity").items()}
        self.familiarity = Familiarity(**fitted) if fitted else None
        self.answering: Answering = FactAnswering(self.network.model, self.description)
        if self.description["answers"]:
            trusted = FittedTrust.from_tensors(within(export.tensors, "answers"), self.blueprint.concepts)
            self.answer_model = trusted.answer_model
            weighing = AnswerWeighing(self.answer_model, trusted.trust, self._calibration(export.budget, device))
            self.answering = WeighedAnswering(self.network.model, weighing, self.description["answers"]["confidence"])
        self.to(device).eval()

    def encode(self, inputs: Prepared) -> tuple[Tensor, Tensor]:
        """Return each sample's state in the model, and [N] whether it is unfamiliar."""
        vectors = self._vectors(inputs)
        features = self.network.features(vectors)[0]
        is_unfamiliar = torch.zeros_like(features[:, 0], dtype=torch.bool)
        if self.blueprint.reads == "features":  # A trained backbone may squash an absurd value into the usual range.
            is_unfamiliar = (vectors.abs() > _ABSURD_FEATURE).any(1)
        if self.familiarity:
            is_unfamiliar = is_unfamiliar | self.familiarity.is_unfamiliar(features)
        return self.network.model.encode(features), is_unfamiliar

    def _vectors(self, inputs: Prepared) -> Tensor:
        """Return what the trained network reads: standardised features, or the pixels or tokens themselves."""
        blueprint = self.blueprint
        if self.frozen:
            with autocast(self.network.target_scale.device, blueprint.precision):
                if blueprint.preprocessing and isinstance(inputs, Tensor):
                    inputs = blueprint.preprocessing(inputs)
                inputs = self.frozen(inputs)[0].float()
        assert isinstance(inputs, Tensor)
        return self.network.standardise(inputs) if blueprint.vector_size else inputs

    def has_absurd_answer(self, answers: Tensor) -> Tensor:
        """Return [N] whether a number among the answers [N, K] lies far outside its concept's training values."""
        columns = self.network.model.columns
        standardised, _ = columns.encode(answers)
        return (standardised.abs() > _ABSURD_ANSWER).any(1)

    def decision(self, output: Tensor, answers: Tensor | None = None, level: int | None = None) -> Decision:
        """Turn the output of the head at `level`, after these answers, into probabilities and a class."""
        level = level or self.network.model.levels[-1]
        rule = self.rules.get(level)
        if rule:
            share = 0.0 if answers is None else self.answering.corrected_share(answers, level)
            return Decision(output, rule.decisive(output, share).argmax(1), rule.probabilities(output, share))
        if not self.description["calibration"]:
            return Decision(output, output.argmax(1), output.softmax(1))
        return Decision(
            output, output.argmax(1), self._calibration(level, output.device).log_probabilities(output).exp()
        )

    def _calibration(self, level: int, device: torch.device) -> Calibration:
        if level in self.rules:
            return Calibration.of_rule(self.rules[level], device)
        stored = self.description["calibration"]
        return Calibration(
            stored["temperatures"][str(level)], torch.tensor(stored["offsets"][str(level)], device=device)
        )

    def _decision_rules(self) -> dict[int, DecisionRule]:
        point = self.description["operating_point"]
        if not point:
            return {}
        positive = self.blueprint.target.values.index(point["positive"])
        return {int(level): DecisionRule(positive, **fields) for level, fields in point["heads"].items()}

    def numbers(self, output: Tensor) -> Tensor:
        """Return a continuous target's predictions in its own unit."""
        return output * self.network.target_scale[1] + self.network.target_scale[0]

    def forward(self, inputs: Prepared, corrections: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the concepts' columns, the classes' probabilities or the number, and the answered class."""
        state, is_unfamiliar = self.encode(inputs)
        model = self.network.model
        output = self.answering.output(state, corrections)
        concepts = self.answering.concept_probabilities(state, corrections) * model.columns.std + model.columns.mean
        decision = self.decision(output, corrections)
        classes = decision.probabilities if model.is_classifier else self.numbers(output)
        has_no_answer = is_unfamiliar | self.has_absurd_answer(corrections)
        has_no_answer = has_no_answer | output.isnan().any(1) | self._lacks_an_input(inputs)
        return concepts, classes, torch.where(has_no_answer, -1, decision.labels)

    def _lacks_an_input(self, inputs: Prepared) -> Tensor:
        """Return [N] whether a case has no input at all, or lacks a feature or part that none did in training."""
        parts = self.blueprint.each_input
        if isinstance(inputs, Tensor):
            inputs = {input_key(0): inputs, PRESENT: torch.ones_like(inputs.flatten(1)[:, :1], dtype=torch.bool)}
        lacks_one = ~inputs[PRESENT].any(1)
        for place, part in enumerate(parts):
            is_missing = ~inputs[PRESENT][:, place, None]
            if part.reads == "features":
                is_missing = is_missing | inputs[input_key(place)].isnan()
            is_required = [column not in part.gaps for column in range(part.vector_size or 1)]
            lacks_one = lacks_one | (is_missing & torch.tensor(is_required, device=is_missing.device)).any(1)
        return lacks_one
