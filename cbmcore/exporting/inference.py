"""From encoded samples and a person's answers to `Prediction`s, and to the answer that would most change one.

Shapes: N samples, K concepts. Answers are [N, K], with NaN where there is none.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cbmcore.data.dataset import Variable
from cbmcore.exporting.deployed import Deployed
from cbmcore.exporting.prediction import ConceptReading, Prediction, Threshold

ConceptValue = bool | str | float


@dataclass(frozen=True)
class Encoded:
    """A sample that has passed the backbone. It stands for that sample in any method, which is then fast."""

    state: Tensor
    is_unfamiliar: bool
    is_cut: bool = False


@torch.no_grad()
def predict_batch(deployed: Deployed, samples: list[Encoded], answers: Tensor) -> list[Prediction]:
    """Predict each sample with its own row of answers. An unfamiliar sample gets no label and no questions."""
    state = torch.stack([sample.state for sample in samples])
    masks = [tuple(mask) for mask in (~answers.isnan()).tolist()]
    by_row: dict[int, Prediction] = {}
    for mask in set(masks):  # Which concepts are answered decides which head predicts.
        rows = [row for row, other in enumerate(masks) if other == mask]
        level = deployed.answering.level(list(mask))
        by_row.update(zip(rows, _predict_with_head(deployed, state[rows], answers[rows], level), strict=True))

    has_absurd_answer = deployed.has_absurd_answer(answers).tolist()
    predictions = []
    for row, sample in enumerate(samples):
        prediction = replace(by_row[row], is_cut=sample.is_cut)
        if sample.is_unfamiliar or has_absurd_answer[row]:
            prediction = replace(
                prediction, label=None, probability=None, check_next=(), unfamiliar=True, is_sure=False
            )
        predictions.append(prediction)
    return predictions


@torch.no_grad()
def confidences(deployed: Deployed, samples: list[Encoded]) -> list[float]:
    """Return the probability of each sample's class before any answer. It is 0 for an unfamiliar one or a number."""
    model = deployed.network.model
    if not model.is_classifier:
        return [0.0] * len(samples)
    state = torch.stack([sample.state for sample in samples])
    level = deployed.answering.level([False] * len(model.problem.concepts))
    probabilities = deployed.decision(model.predict(state, None, level), None, level).probability.tolist()
    return [0.0 if sample.is_unfamiliar else p for sample, p in zip(samples, probabilities, strict=True)]


def _predict_with_head(deployed: Deployed, state: Tensor, answers: Tensor, level: int) -> Iterator[Prediction]:
    model = deployed.network.model
    class_names = model.problem.target.values
    outputs = deployed.answering.output(state, answers, level)
    decision = deployed.decision(outputs, answers, level)
    advice = deployed.answering.advice(state, answers, decision)
    rule = deployed.rules.get(level)
    threshold = Threshold(class_names[rule.positive], rule.threshold_risk) if rule else None

    for row, concepts in enumerate(_concept_readings(deployed, state, answers, level, decision.labels)):
        check_next = tuple(concepts[place].name for place in advice[row].check_next)
        if not model.is_classifier:
            number = deployed.numbers(outputs[row]).item()
            yield Prediction(number, None, level, concepts, check_next, guess=number)
            continue
        label = class_names[decision.labels[row]]
        probabilities = dict(zip(class_names, decision.probabilities[row].tolist(), strict=True))
        yield Prediction(
            label,
            probabilities[label],
            level,
            concepts,
            check_next,
            guess=label,
            probabilities=probabilities,
            is_sure=advice[row].is_sure,
            threshold=threshold,
        )


def _concept_readings(
    deployed: Deployed, state: Tensor, answers: Tensor, level: int, labels: Tensor
) -> Iterator[tuple[ConceptReading, ...]]:
    columns = deployed.network.model.columns
    target_unit = deployed.network.target_scale[1]
    probabilities = deployed.answering.concept_probabilities(state, answers)
    values = columns.decode(probabilities).tolist()
    confidence = columns.confidence(probabilities).tolist()
    contributions = (target_unit * deployed.answering.contributions(state, answers, level, labels)).tolist()
    is_answered = (~answers.isnan()).tolist()
    for i in range(len(state)):
        yield tuple(
            ConceptReading(
                name=concept.name,
                value=_value_of(concept, values[i][j]),
                confidence=None if concept.kind == "continuous" else confidence[i][j],
                contribution=None if math.isnan(contributions[i][j]) else contributions[i][j],
                corrected=is_answered[i][j],
                is_learnt=concept.name not in deployed.description["not_learnt"],
            )
            for j, concept in enumerate(columns.concepts)
        )


@torch.no_grad()
def most_decisive_answer(
    deployed: Deployed, sample: Encoded, answers: Tensor, prediction: Prediction
) -> dict[str, ConceptValue]:
    """Find the one answer, other than a concept's present value, that would most change a prediction.

    `answers` is [1, K]. A continuous concept is tried two standard deviations either side of its mean.
    """
    model = deployed.network.model
    answering = deployed.answering
    columns = model.columns
    state = sample.state[None]
    first_columns = columns.offsets[:-1]
    value_counts = [max(concept.width, 2) for concept in columns.concepts]
    present = columns.decode(answering.concept_probabilities(state, answers))[0]

    largest_change = -math.inf
    best: dict[str, ConceptValue] = {}
    for value in range(max(value_counts)):
        tried = torch.where(columns.continuous, columns.mean + (4 * value - 2) * columns.std, value)[first_columns]
        is_candidate = answers[0].isnan() & (tried.new_tensor(value_counts) > value) & (tried != present)
        outputs = answering.outputs_if_each(state, answers, torch.where(is_candidate, tried, torch.nan)[None])[0]
        if model.is_classifier:
            predicted_class = model.problem.target.values.index(str(prediction.guess))
            changes = -outputs.log_softmax(1)[:, predicted_class]
        else:
            changes = (outputs - answering.output(state, answers))[:, 0].abs()
        change, place = changes.masked_fill(~is_candidate, -math.inf).max(0)
        if change > largest_change:
            concept = columns.concepts[place]
            largest_change = change.item()
            best = {concept.name: _value_of(concept, tried[place].item())}
    return best


def _value_of(concept: Variable, code: float) -> ConceptValue:
    if concept.kind == "categorical":
        return concept.values[int(code)]
    return bool(code) if concept.kind == "binary" else code
