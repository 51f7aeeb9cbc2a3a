"""An export as one torch module, from prepared inputs and corrections to concepts and classes."""

from typing import Any

import torch
from torch import Tensor, nn

from cbmcore.base.device import autocast
from cbmcore.data.clip import PhraseScorer
from cbmcore.evaluation.experts.interview import Weighing
from cbmcore.evaluation.metrics.operating_point import margins
from cbmcore.evaluation.temperature import Calibration
from cbmcore.exporting.answering import Answering, AsFacts, Weighed
from cbmcore.exporting.exporter import Export
from cbmcore.exporting.familiarity import Familiarity
from cbmcore.exporting.trust_record import FittedTrust
from cbmcore.training.config import within
from cbmcore.training.network import Blueprint, Network


class Deployed(nn.Module):
    """The network with its frozen backbone, its calibration, its operating point and its doubt."""

    def __init__(self, export: Export, device: torch.device, precision: str | None = None) -> None:
        super().__init__()
        self.description: dict[str, Any] = export.description
        self.blueprint = Blueprint.from_json(self.description | ({"precision": precision} if precision else {}))
        self.network = Network(self.blueprint, load_weights=False)
        self.network.load_state_dict(within(export.tensors, "network"))
        self.frozen: nn.Module | None = None
        if self.blueprint.backbone.frozen and self.blueprint.reads != "features":
            if clip := self.description["clip"]:
                self.frozen = PhraseScorer(clip, self.blueprint.side_inputs)
            else:
                self.frozen = self.blueprint.pipeline.build(load_weights=False)
            self.frozen.load_state_dict(within(export.tensors, "frozen"))
        fitted = {name: tensor.to(device) for name, tensor in within(export.tensors, "familiarity").items()}
        self.familiarity = Familiarity(**fitted) if fitted else None
        self.answering: Answering = AsFacts(self.network.model, self.description)
        if self.description["answers"]:
            trusted = FittedTrust.from_tensors(within(export.tensors, "answers"), self.blueprint.concepts)
            self.answer_model = trusted.answer_model
            weighing = Weighing(self.answer_model, trusted.trust, self._calibration(export.budget, device))
            self.answering = Weighed(self.network.model, weighing, self.description["answers"]["confidence"])
        self.to(device).eval()

    def encode(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The state of each sample, and whether it is unfamiliar."""
        blueprint = self.blueprint
        if self.frozen:
            with autocast(inputs.device, blueprint.precision):
                inputs = self.frozen(blueprint.preprocessing(inputs) if blueprint.preprocessing else inputs)[0].float()
        features = self.network.features(self.network.standardise(inputs) if blueprint.vector_size else inputs)[0]
        never = torch.zeros_like(features[:, 0], dtype=torch.bool)
        return self.network.model.encode(features), self.familiarity.is_unfamiliar(
            features
        ) if self.familiarity else never

    def probabilities(self, output: Tensor, level: int) -> Tensor:
        if not self.description["calibration"]:
            return output.softmax(1)
        return self._calibration(level, output.device).log_probabilities(output).exp()

    def _calibration(self, level: int, device: torch.device) -> Calibration:
        stored = self.description["calibration"]
        return Calibration(stored["temperatures"][str(level)], torch.tensor(stored["offsets"], device=device))

    def labels(self, output: Tensor) -> Tensor:
        """The likeliest class, or of two classes the one that the operating point gives."""
        if not (point := self.description["operating_point"]):
            return output.argmax(1)
        positive = self.blueprint.target.values.index(point["positive"])
        return torch.where(margins(output, positive) > point["log_odds"], positive, 1 - positive)

    def numbers(self, output: Tensor) -> Tensor:
        """A continuous target in its own unit."""
        return output * self.network.target_scale[1] + self.network.target_scale[0]

    def forward(self, inputs: Tensor, corrections: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Through the full head: the concepts' columns, the classes' probabilities or the number, and the answer."""
        (state, is_unfamiliar), model = self.encode(inputs), self.network.model
        output = self.answering.output(state, corrections)
        concepts = self.answering.concept_probabilities(state, corrections) * model.columns.std + model.columns.mean
        classes = self.probabilities(output, model.levels[-1]) if model.is_classifier else self.numbers(output)
        return concepts, classes, torch.where(is_unfamiliar, -1, self.labels(output))
