"""The evidence model: one joint distribution over concepts and class, in which a correction is an observation.

    p(c, y | x) ∝ exp(b_y + s_y(x)) · Π_j a_j(c_j | x) · T_j(c_j | y)

a_j is the input's evidence on concept j, T_j a table of each class's concepts, and s the side channel. Given the class,
the concepts are independent. So every marginal is a sum, and being told a value adds a term to each class's logit.

Shapes: B samples, K concepts with at most V values each, C classes.
"""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from cbmcore.base.about import About
from cbmcore.base.ranges import LogUniform, Uniform
from cbmcore.models.parts.batch import Batch
from cbmcore.models.parts.log_sums import LogSums
from cbmcore.models.protocol import ConceptModel, Correction, ModelConfig, Problem, Step, corrected, register_model

_SMOOTHING, _NO_VALUE, _TINY = 0.01, -1e4, 1e-30


class EvidenceConfig(ModelConfig):
    """The keys of `evidence`."""

    dropout: float = Field(0.3, ge=0, lt=1)
    encoder_hidden: NonNegativeInt = 512
    hidden_dropout: float = Field(0.5, ge=0, lt=1)
    """Dropout on the encoder's hidden layer."""
    concept_weight: float = Field(0.3, ge=0)
    correction_weight: float = Field(3.0, ge=0)
    side_channel: bool = True
    """Let the input reach the class around the concepts. Training serves both ways, and the report shows both."""
    expert_error: float = Field(0.01, ge=0, lt=0.5)
    """The chance that a correction is wrong. Above 0, one wrong answer can't rule the true class out."""
    bins: int = Field(5, ge=2, le=32)
    """A continuous concept is cut into this many bins, each with an equal share of the training values."""


class Factors(NamedTuple):
    """The joint distribution of B samples."""

    evidence: Tensor
    """[B, K, V] ln a."""
    table: Tensor
    """[K, V, C] ln T."""
    open_terms: Tensor
    """[B, K, C] ln Σ_v a(v) T(v | y): what each concept adds to the logits while it is open."""
    shut_logits: Tensor
    """[B, C] ln p(y | x) without the side channel, up to a constant."""
    side: Tensor
    """[B, C] s."""


@register_model("evidence")
class Evidence(ConceptModel):
    """The evidence model. Its state is the evidence's logits [B, K · V], and then the side channel's [B, C]."""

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
    padding: Tensor
    """[K, V] 0 for a concept's values, and far below that for the slots that it doesn't need."""
    edges: Tensor
    """[K, V − 1] for a continuous concept, where each bin ends, as a standardised value."""
    centres: Tensor
    """[K, V] the mean of each such bin."""
    slot: Tensor
    """[D] the value that each column stands for."""
    firsts: Tensor
    """[K] each concept's first column."""
    beliefs: Tensor
    """[C, D] what `class_table` gives."""

    def __init__(self, config: EvidenceConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        sizes = torch.tensor([config.bins if c.kind == "continuous" else max(c.width, 2) for c in problem.concepts])
        count, values = len(sizes), int(sizes.max())
        self.register_buffer("padding", _NO_VALUE * (torch.arange(values) >= sizes[:, None]), persistent=False)
        self.register_buffer("slot", self.columns.category.abs(), persistent=False)
        self.register_buffer("firsts", torch.tensor(self.columns.offsets[:-1]), persistent=False)
        self.register_buffer("edges", torch.full((count, values - 1), torch.inf))
        self.register_buffer("centres", torch.zeros(count, values))
        self.register_buffer("beliefs", torch.zeros(self.outputs, self.columns.width))

        hidden = config.encoder_hidden
        layers = [nn.Linear(problem.features, hidden), nn.ReLU(), nn.Dropout(config.hidden_dropout)] if hidden else []
        last = nn.Linear(hidden or problem.features, count * values + self.outputs)
        for parameter in last.parameters():
            nn.init.zeros_(parameter)
        self.encoder = nn.Sequential(nn.Dropout(config.dropout), *layers, last)
        self.table = nn.Parameter(torch.zeros(count, values, self.outputs))
        self.prior = nn.Parameter(torch.zeros(self.outputs))
        self.rows_at_once = max(8, 2**23 // self.table.numel())

    def head_parameters(self) -> Iterable[nn.Parameter]:
        return [self.table, self.prior]

    @torch.no_grad()
    def prepare(self, train: Batch, features: object) -> None:
        """The bins, the table and the prior start from the training labels."""
        for j in (j for j, concept in enumerate(self.problem.concepts) if concept.kind == "continuous"):
            column, bins = self.columns.offsets[j], self.config.bins
            if len(known := train.concepts[train.known[:, column], column].sort().values):
                self.edges[j, : bins - 1] = known[torch.arange(1, bins, device=known.device) * len(known) // bins]
                members = F.one_hot(torch.bucketize(known, self.edges[j, : bins - 1]), bins).float()
                self.centres[j, :bins] = known @ members / members.sum(0).clamp(min=1)
        counts = torch.zeros_like(self.table).permute(2, 0, 1).contiguous()
        for concepts, known, target in zip(*(values.split(4096) for values in train), strict=True):
            given = F.one_hot(self.answer_indices(concepts), self.padding.shape[1]) * known[:, self.firsts, None]
            counts.index_add_(0, target, given.float())
        self.table.copy_((counts.permute(1, 2, 0) + _SMOOTHING).log().log_softmax(1))
        frequencies = train.target.bincount(minlength=self.outputs) * (
            1 if self.class_weight is None else self.class_weight
        )
        self.prior.copy_((frequencies + 0.5).log().log_softmax(0))

    def answer_indices(self, columns: Tensor) -> Tensor:
        """From columns [B, D] to each concept's value or bin [B, K]."""
        values = columns.new_zeros(len(columns), len(self.firsts)).index_add(1, self.columns.owner, columns * self.slot)
        if self.columns.any_continuous:
            values = torch.where(self.columns.continuous[self.firsts], (values[..., None] > self.edges).sum(2), values)
        return values.long()

    def encode(self, features: Tensor) -> Tensor:
        return self.encoder(features)

    def _log_factors(self, state: Tensor) -> tuple[Tensor, Tensor]:
        logits = state[:, : self.padding.numel()].float().unflatten(1, self.padding.shape)
        return (logits + self.padding).log_softmax(2), (self.table.float() + self.padding[..., None]).log_softmax(1)

    def factors(self, state: Tensor) -> Factors:
        """Always in float32 and as logarithms, since a product over many concepts would underflow."""
        (evidence, table), side = self._log_factors(state), state[:, self.padding.numel() :].float()
        with torch.autocast(state.device.type, enabled=False):
            sums = torch.bmm((evidence.exp() + _TINY).transpose(0, 1), table.exp())
        open_terms = sums.log().transpose(0, 1)
        return Factors(evidence, table, open_terms, self.prior + open_terms.sum(1), side)

    def _logits(self, factors: Factors) -> Tensor:
        return factors.shut_logits + factors.side if self.config.side_channel else factors.shut_logits

    def _log_chances(self, factors: Factors, values: Tensor) -> Tensor:
        """[B, K, C] ln p(c_j = its value in `values` | y, x)."""
        rows = values + torch.arange(len(self.firsts), device=values.device) * self.padding.shape[1]
        of_table = F.embedding(rows, factors.table.flatten(0, 1))
        return factors.evidence.gather(2, values[..., None]) + of_table - factors.open_terms

    def _as_told(self, chances: Tensor) -> Tensor:
        """From the chances [B, K, ...] of a value to those that a fallible expert names it."""
        error = self.config.expert_error
        slip = (error / ((self.padding == 0).sum(1) - 1)).view(-1, *[1] * (chances.ndim - 2))
        return torch.addcmul(slip, chances, 1 - error - slip)

    def _answers(self, factors: Factors, correction: Correction) -> Tensor:
        """[B, K, C] what each of the expert's answers adds to the logits."""
        logs = self._log_chances(factors, self.answer_indices(correction.values))
        logs = self._as_told(logs.exp()).log() if self.config.expert_error else logs
        return logs * correction.mask[:, self.firsts, None]

    def _corrected_logits(self, factors: Factors, correction: Correction | None) -> Tensor:
        logits = self._logits(factors)
        return logits if correction is None else logits + self._answers(factors, correction).sum(1)

    def predict(self, state: Tensor, correction: Correction | None = None, level: int | None = None) -> Tensor:
        return self._corrected_logits(self.factors(state), correction).log_softmax(1)

    def side_channel_output(self, state: Tensor, correction: Correction | None, is_open: bool) -> Tensor:
        factors = self.factors(state)
        logits = factors.shut_logits + is_open * factors.side
        return logits if correction is None else logits + self._answers(factors, correction).sum(1)

    def predict_along(self, state: Tensor, values: Tensor, turn: Tensor, count: int) -> Iterator[Tensor]:
        """A running sum of the answers' terms."""
        factors = self.factors(state)
        answers = self._answers(factors, Correction(values, torch.ones_like(turn, dtype=torch.bool)))
        steps = answers.new_zeros(count + 2, len(state), self.outputs)
        places = (turn[:, self.firsts].clamp(max=count) + 1).T[..., None].expand(-1, -1, self.outputs)
        steps.scatter_add_(0, places, answers.transpose(0, 1))
        return accumulate(steps[1:-1], initial=self._logits(factors))

    def _given_the_class(self, factors: Factors) -> Tensor:
        """[B, K, V, C] p(c_j = v | y, x)."""
        return (factors.evidence[..., None] + factors.table - factors.open_terms[:, :, None]).exp_()

    def answer_chances(self, state: Tensor) -> Tensor:
        return self._as_told(self._given_the_class(self.factors(state))) * (self.padding == 0)[..., None]

    def probabilities_after(self, state: Tensor, correction: Correction | None) -> Tensor:
        """[B, D] each concept's probability once the corrections are known. An answer moves the others."""
        factors = self.factors(state)
        weights = (self._corrected_logits(factors, correction).log_softmax(1)[:, None] - factors.open_terms).exp()
        marginals = factors.evidence.exp() * torch.einsum("bkc,kvc->bkv", weights, factors.table.exp())
        return corrected(self._as_columns(marginals), correction)

    def _as_columns(self, chances: Tensor) -> Tensor:
        """From the chances [B, K, V] of each value to columns [B, D]. A continuous concept gets its mean."""
        means = (chances * self.centres).sum(2)[:, self.columns.owner]
        return torch.where(self.columns.continuous, means, chances[:, self.columns.owner, self.slot].clamp(0, 1))

    def concept_probabilities(self, state: Tensor) -> Tensor:
        return self.probabilities_after(state, None)

    def representation(self, state: Tensor) -> Tensor:
        probabilities = self.concept_probabilities(state)
        return torch.where(self.columns.continuous, probabilities, probabilities.logit(1e-7))[..., None]

    @torch.no_grad()
    def calibrate(self, state: Tensor, batch: Batch) -> None:
        """A class's belief is the mean over its samples of p(c | y, x). The table counts as one more sample."""
        totals = (self.table + self.padding[..., None]).softmax(1).permute(2, 0, 1).contiguous()
        for states, target in zip(state.split(4096), batch.target.split(4096), strict=True):
            evidence, table = self._log_factors(states)
            totals.index_add_(0, target, (evidence + table.permute(2, 0, 1)[target]).softmax(2))
        self.beliefs = self._as_columns(totals / totals.sum(2, keepdim=True))

    def class_table(self) -> Tensor:
        return self.beliefs

    def contributions(self, state: Tensor, correction: Correction, level: int) -> Tensor:
        factors = self.factors(state)
        terms = factors.open_terms + self._answers(factors, correction)
        predicted = self._corrected_logits(factors, correction).argmax(1)
        margins = terms.take_along_dim(predicted[:, None, None], 2)[..., 0] - terms.mean(2)
        return torch.zeros_like(correction.values).index_copy(1, self.firsts, margins)

    def loss_terms(self, state: Tensor, batch: Batch, step: Step) -> dict[str, Tensor]:
        """The class from the input, the concepts from both, and the class from a random share of the concepts.

        The first two are also trained with the side channel shut, so that one set of weights serves both ways.
        """
        (evidence, table), side = self._log_factors(state), state[:, self.padding.numel() :].float()
        known = batch.known[:, self.firsts]
        given = F.one_hot(self.answer_indices(batch.concepts), self.padding.shape[1]).float()
        is_told = known & (torch.rand_like(given[..., 0]) < torch.rand_like(given[:, :1, 0]))
        with torch.autocast(state.device.type, enabled=False):
            by_concept = (evidence.exp() + _TINY).transpose(0, 1).contiguous()
            of_all, of_open = LogSums.apply(by_concept, table.exp(), (~is_told).T.float())
            # An answer puts its row of the table in the place of its open term. Its evidence is alike for every class.
            of_told = (given * is_told[..., None]).flatten(1) @ table.flatten(0, 1)
        shut, after = self.prior + of_all, self.prior + side + of_open + of_told
        in_its_class = (evidence + table.permute(2, 0, 1)[batch.target]).log_softmax(2)
        of_labels = (in_its_class * given).sum(2)
        concept = -(of_labels * known * self.columns.label_weight[self.firsts]).sum() / len(state)
        return {
            "task": self.task_loss(shut + side, batch.target),
            "concept": (1 + self.config.concept_weight) * concept,
            "corrected": self.config.correction_weight * self.task_loss(after, batch.target),
            "shut": self.task_loss(shut, batch.target),
        }
