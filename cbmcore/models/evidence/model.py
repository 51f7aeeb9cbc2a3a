"""The evidence model: one joint distribution over concepts and class, in which a correction is an observation.

    p(c, y | x) ∝ exp(b_y + s_y(x)) · Π_j a_j(c_j | x) · T_j(c_j | y)

a_j is the input's evidence on concept j, T_j a table of each class's concepts, and s the side channel. Given the class,
the concepts are independent. So every marginal is a sum, and being told a value adds a term to each class's logit.

Shapes: B samples, K concepts with S values in all, C classes.
"""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Annotated, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from cbmcore.config.about import About
from cbmcore.config.ranges import LogUniform, Uniform
from cbmcore.config.section import Formerly
from cbmcore.models.evidence.joint import TINY, Factors, sum_of_open_terms
from cbmcore.models.layers.answer_slots import AnswerSlots
from cbmcore.models.layers.batch import Batch
from cbmcore.models.protocol import ConceptModel, Correction, ModelConfig, Problem, Step, corrected, register_model

_SMOOTHING = 0.01


class EvidenceConfig(ModelConfig):
    """The keys of `evidence`."""

    dropout: float = Field(0.3, ge=0, lt=1)
    encoder_hidden: NonNegativeInt = 512
    hidden_dropout: float = Field(0.5, ge=0, lt=1)
    """Dropout on the encoder's hidden layer."""
    concept_weight: float = Field(0.3, ge=0)
    correction_weight: float = Field(3.0, ge=0)
    """Weight of the task loss after simulated corrections, in training."""
    side_channel: bool = True
    """Let the input reach the class around the concepts. One model runs with or without it; the report has both."""
    side_probe: Annotated[bool, Formerly(False)] = True
    """The side channel is a linear probe on the features, trained by its own loss and at the head's rate. Otherwise it
    is a further output of the encoder."""
    expert_error: float = Field(0.01, ge=0, lt=0.5)
    """The chance that a correction is wrong. Above 0, one wrong answer can't rule the true class out."""
    bins: int = Field(5, ge=2, le=32)
    """A continuous concept is cut into this many bins, each with an equal share of the training values."""


@register_model("evidence")
class Evidence(ConceptModel):
    """The evidence model. Its state is the evidence's logits [B, S], and then the side channel's [B, C]."""

    Config = EvidenceConfig
    about = About(
        """Ours: one joint distribution over concepts and class, in which a correction is an observation, and an unknown
        concept is summed out. It assumes that the concepts are independent given the class and the input, and that an
        expert errs at random. With `model.side_channel=false`, the class depends on the input only through the
        concepts. Havasi et al.'s side channel and the energy-based CBM are its relatives.""",
        r"p(c, y \mid x) \propto e^{b_y + s_y(x)} \prod_j a_j(c_j \mid x) \, T_j(c_j \mid y)",
    )
    search: ClassVar = {"model.concept_weight": LogUniform(0.05, 3), "model.hidden_dropout": Uniform(0, 0.7)}
    takes_continuous = frozenset({"concepts"})
    edges: Tensor
    """[K, bins − 1] for a continuous concept, where each bin ends, as a standardised value."""
    centres: Tensor
    """[S] the mean of each such bin."""
    slot_of_columns: Tensor
    """[D] the value that each column stands for."""
    firsts: Tensor
    """[K] each concept's first column."""
    slip: Tensor
    """[S] the chance that the expert names this value by mistake."""
    beliefs: Tensor
    """[C, D] what `class_table` gives."""

    def __init__(self, config: EvidenceConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        sizes = [config.bins if c.kind == "continuous" else max(c.width, 2) for c in problem.concepts]
        self.slots = AnswerSlots(sizes)
        slot_of_columns = self.slots.first[self.columns.owner] + self.columns.category.abs()
        slip = config.expert_error / (torch.tensor(sizes)[self.slots.owner] - 1)
        self.register_buffer("slot_of_columns", slot_of_columns, persistent=False)
        self.register_buffer("firsts", torch.tensor(self.columns.offsets[:-1]), persistent=False)
        self.register_buffer("slip", slip, persistent=False)
        self.register_buffer("edges", torch.full((len(sizes), config.bins - 1), torch.inf))
        self.register_buffer("centres", torch.zeros(self.slots.count))
        self.register_buffer("beliefs", torch.zeros(self.outputs, self.columns.width))

        hidden = config.encoder_hidden
        layers = [nn.Linear(problem.features, hidden), nn.ReLU(), nn.Dropout(config.hidden_dropout)] if hidden else []
        width = self.slots.count if config.side_probe else self.slots.count + self.outputs
        self.encoder = nn.Sequential(
            nn.Dropout(config.dropout), *layers, _zero_linear(hidden or problem.features, width)
        )
        self.probe = _zero_linear(problem.features, self.outputs) if config.side_probe else None
        self.table = nn.Parameter(torch.zeros(self.slots.count, self.outputs))
        self.prior = nn.Parameter(torch.zeros(self.outputs))
        self.rows_at_once = max(8, 2**23 // self.table.numel())

    def head_parameters(self) -> Iterable[nn.Parameter]:
        return [self.table, self.prior, *(self.probe.parameters() if self.probe else ())]

    @torch.no_grad()
    def prepare(self, train: Batch, features: object) -> None:
        """Initialise the bins, the table and the prior from the training labels."""
        for j, concept in enumerate(self.problem.concepts):
            if concept.kind == "continuous":
                column = self.columns.offsets[j]
                self._fit_bins(j, train.concepts[train.known[:, column], column])
        counts = torch.zeros_like(self.table.T)
        for concepts, known, target in zip(*(values.split(4096) for values in train), strict=True):
            counts.index_add_(0, target, self._given(concepts, known))
        self.table.copy_(self.slots.normalised(counts + _SMOOTHING).log().T)
        frequencies = train.target.bincount(minlength=self.outputs)
        if self.class_weight is not None:
            frequencies = frequencies * self.class_weight
        self.prior.copy_((frequencies + 0.5).log().log_softmax(0))

    def _fit_bins(self, concept: int, values: Tensor) -> None:
        if not len(values):
            return
        values = values.sort().values
        bins = self.config.bins
        self.edges[concept] = values[torch.arange(1, bins, device=values.device) * len(values) // bins]
        members = F.one_hot(torch.bucketize(values, self.edges[concept]), bins).float()
        first = self.slots.offsets[concept]
        self.centres[first : first + bins] = values @ members / members.sum(0).clamp(min=1)

    def answer_slots(self) -> AnswerSlots:
        return self.slots

    def answer_indices(self, columns: Tensor) -> Tensor:
        categories = columns * self.columns.category.abs()
        values = columns.new_zeros(len(columns), len(self.firsts)).index_add(1, self.columns.owner, categories)
        if self.columns.any_continuous:
            values = torch.where(self.columns.continuous[self.firsts], (values[..., None] > self.edges).sum(2), values)
        return self.slots.first + values.long()

    def _given(self, columns: Tensor, known: Tensor) -> Tensor:
        """[B, S] 1 at the value of each known concept, and 0 elsewhere."""
        is_known = known[:, self.firsts].float()
        return is_known.new_zeros(len(columns), self.slots.count).scatter(1, self.answer_indices(columns), is_known)

    def encode(self, features: Tensor) -> Tensor:
        if self.probe is None:
            return self.encoder(features)
        features = self.encoder[0](features)
        return torch.cat([self.encoder[1:](features), self.probe(features)], 1)

    def _log_table(self) -> Tensor:
        return self.slots.log_softmax(self.table.float()[None])[0]

    def _split(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Split the state into the evidence ln a [B, S] and the side channel [B, C]."""
        logits, side = state.float().split([self.slots.count, self.outputs], 1)
        return self.slots.log_softmax(logits), side

    def _blocks(self, evidence: Tensor, table: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield a [concepts, B, V] and T [concepts, V, C] for the concepts of each size V."""
        for of_inputs, of_classes in zip(self.slots.blocks(evidence), self.slots.blocks(table[None]), strict=True):
            yield of_inputs.transpose(0, 1), of_classes[0]

    def factors(self, state: Tensor) -> Factors:
        """Compute the joint distribution, in float32 and as logarithms, since a product over many concepts would
        underflow.
        """
        evidence, side = self._split(state)
        table = self._log_table()
        with torch.autocast(state.device.type, enabled=False):
            sums = [torch.bmm(a, t).transpose(0, 1) for a, t in self._blocks(evidence.exp() + TINY, table.exp())]
        open_terms = self.slots.by_concept(sums).log()
        return Factors(evidence, table, open_terms, self.prior + open_terms.sum(1), side)

    def _logits(self, factors: Factors) -> Tensor:
        return factors.shut_logits + factors.side if self.config.side_channel else factors.shut_logits

    def _with_expert_error(self, chances: Tensor, slip: Tensor) -> Tensor:
        """Turn the chances [..., C] of some values into the chances that a fallible expert names them."""
        return torch.addcmul(slip[..., None], chances, 1 - self.config.expert_error - slip[..., None])

    def _answers(self, factors: Factors, correction: Correction) -> Tensor:
        """[B, K, C] what each of the expert's answers adds to the logits: ln p(answer | y, x)."""
        slots = self.answer_indices(correction.values)
        logs = factors.evidence.gather(1, slots)[..., None] + F.embedding(slots, factors.table) - factors.open_terms
        if self.config.expert_error:
            logs = self._with_expert_error(logs.exp(), self.slip[self.slots.first]).log()
        return logs * correction.mask[:, self.firsts, None]

    def _corrected_logits(self, factors: Factors, correction: Correction | None) -> Tensor:
        logits = self._logits(factors)
        return logits if correction is None else logits + self._answers(factors, correction).sum(1)

    def predict(self, state: Tensor, correction: Correction | None = None, level: int | None = None) -> Tensor:
        return self._corrected_logits(self.factors(state), correction).log_softmax(1)

    def side_channel_output(self, state: Tensor, correction: Correction | None, is_open: bool) -> Tensor:
        factors = self.factors(state)
        logits = factors.shut_logits + factors.side if is_open else factors.shut_logits
        return logits if correction is None else logits + self._answers(factors, correction).sum(1)

    def predict_along(self, state: Tensor, values: Tensor, turn: Tensor, count: int) -> Iterator[Tensor]:
        """Yield the logits after each further correction, as a running sum of the answers' terms."""
        factors = self.factors(state)
        answers = self._answers(factors, Correction(values, torch.ones_like(turn, dtype=torch.bool)))
        steps = answers.new_zeros(count + 2, len(state), self.outputs)
        places = (turn[:, self.firsts].clamp(max=count) + 1).T[..., None].expand(-1, -1, self.outputs)
        steps.scatter_add_(0, places, answers.transpose(0, 1))
        return accumulate(steps[1:-1], initial=self._logits(factors))

    def answer_chances(self, state: Tensor) -> Tensor:
        factors = self.factors(state)
        logs = (factors.evidence[..., None] + factors.table).sub_(factors.open_terms[:, self.slots.owner])
        return self._with_expert_error(logs.exp_(), self.slip)

    def probabilities_after(self, state: Tensor, correction: Correction | None) -> Tensor:
        """[B, D] each concept's probability once the corrections are known. An answer moves the others."""
        factors = self.factors(state)
        weights = (self._corrected_logits(factors, correction).log_softmax(1)[:, None] - factors.open_terms).exp()
        expected = torch.einsum("bsc,sc->bs", weights[:, self.slots.owner], factors.table.exp())
        return corrected(self._as_columns(factors.evidence.exp() * expected), correction)

    def _as_columns(self, chances: Tensor) -> Tensor:
        """From the chances [B, S] of each value to columns [B, D]. A continuous concept gets its mean."""
        means = self.slots.totals(chances * self.centres)[:, self.columns.owner]
        return torch.where(self.columns.continuous, means, chances[:, self.slot_of_columns].clamp(0, 1))

    def concept_probabilities(self, state: Tensor) -> Tensor:
        return self.probabilities_after(state, None)

    def concept_logits(self, state: Tensor) -> Tensor:
        """Return what the input itself says of each column, without what the likely classes add."""
        chances = self._as_columns(self.slots.log_softmax(state[:, : self.slots.count]).exp())
        return torch.where(self.columns.continuous, chances, chances.logit(1e-15))

    def representation(self, state: Tensor) -> Tensor:
        probabilities = self.concept_probabilities(state)
        return torch.where(self.columns.continuous, probabilities, probabilities.logit(1e-7))[..., None]

    def _in_their_class(self, evidence: Tensor, table: Tensor, target: Tensor) -> Tensor:
        """[B, S] ln p(c_j = v | y, x) for each sample's own class."""
        return self.slots.log_softmax(evidence + F.embedding(target, table.T))

    @torch.no_grad()
    def calibrate(self, state: Tensor, batch: Batch) -> None:
        """Store each class's mean of p(c | y, x) over its samples. The table counts as one more sample."""
        table = self._log_table()
        totals = table.exp().T.contiguous()
        for states, target in zip(state.split(4096), batch.target.split(4096), strict=True):
            totals.index_add_(0, target, self._in_their_class(self._split(states)[0], table, target).exp())
        self.beliefs = self._as_columns(self.slots.normalised(totals))

    def class_table(self) -> Tensor:
        return self.beliefs

    def contributions(self, state: Tensor, correction: Correction, level: int) -> Tensor:
        factors = self.factors(state)
        terms = factors.open_terms + self._answers(factors, correction)
        predicted = self._corrected_logits(factors, correction).argmax(1)
        margins = terms.take_along_dim(predicted[:, None, None], 2)[..., 0] - terms.mean(2)
        return torch.zeros_like(correction.values).index_copy(1, self.firsts, margins)

    def loss_terms(self, state: Tensor, batch: Batch, step: Step) -> dict[str, Tensor]:
        """Score the class given the input, the concepts given both, and the class given a random share of the
        concepts.

        The first two are also trained with the side channel shut, so that one model runs with or without it.
        """
        evidence, side = self._split(state)
        table = self._log_table()
        given = self._given(batch.concepts, batch.known)
        known = batch.known[:, self.firsts]
        draws = torch.rand_like(known, dtype=torch.float)
        is_corrected = known & (draws < torch.rand_like(draws[:, :1]))
        # An answer leaves one value of its concept possible. Its evidence is the same for every class, and drops out.
        chances = evidence.exp()
        after_corrections = torch.where(is_corrected[:, self.slots.owner], given, chances)
        with torch.autocast(state.device.type, enabled=False):
            blocks = self._blocks(torch.cat([chances, after_corrections]), table.exp())
            logits = self.prior + sum(sum_of_open_terms(a, t) for a, t in blocks)
        shut, after = logits.chunk(2)
        weights = given * self.columns.label_weight[self.firsts][self.slots.owner]
        concept = -(self._in_their_class(evidence, table, batch.target) * weights).sum() / len(state)
        probe_term = {"probe": self.task_loss(side, batch.target)} if self.probe else {}
        return probe_term | {
            "task": self.task_loss(shut + side, batch.target),
            "concept": (1 + self.config.concept_weight) * concept,
            "corrected": self.config.correction_weight * self.task_loss(after + side, batch.target),
            "shut": self.task_loss(shut, batch.target),
        }


def _zero_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
