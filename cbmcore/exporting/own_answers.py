"""Fitting an export's trust to the answers of the people who will use it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cbmcore.config.errors import UserError
from cbmcore.evaluation.experts.answer_model import AnswerSource
from cbmcore.evaluation.experts.simulated import in_the_models_order
from cbmcore.evaluation.experts.trust import (
    LEAST_SAMPLES,
    MOST_SAMPLES,
    Panel,
    answered_samples,
    count_stops,
    fit_trust,
)
from cbmcore.exporting.answering import WeighedAnswering
from cbmcore.exporting.exporter import Export
from cbmcore.exporting.outside_data import observe_outside_data, peoples_answers
from cbmcore.exporting.predictor import Predictor
from cbmcore.exporting.trust_record import FittedTrust


def fitted_to_answers(export: Export, table: Path, keys: Mapping[str, Any]) -> tuple[Export, list[str]]:
    """Return the export with its trust fitted to a table of samples, classes and answers, and notes on that table.

    With too few answers it is returned as it is.
    """
    model = Predictor(export)
    if not isinstance(model.deployed.answering, WeighedAnswering):
        raise UserError("--answers fits the weight of answers, and this export takes them as facts or not at all.")
    seen, _ = observe_outside_data(model, table, keys)
    notes = [*seen.dataset.notes, *seen.dataset.cautions]
    answers = in_the_models_order(seen, peoples_answers(seen.dataset))
    has_answers = ~answers.isnan().all(2)
    samples = int(has_answers.any(1).sum())
    if samples < LEAST_SAMPLES:
        too_few = f"{table.name} has answers on {samples} new samples, and fitting the trust takes {LEAST_SAMPLES}."
        return export, [*notes, f"{too_few} The default stays."]

    weighing = model.deployed.answering.weighing
    labels = in_the_models_order(seen, seen.dataset.concept_values)
    classes = seen.truth.target

    def panel(is_held_out: Tensor) -> Panel:
        """Answers are tried with an answer model that hasn't counted them."""
        answer_model = weighing.answer_model.updated(answers[~is_held_out], labels[~is_held_out], classes[~is_held_out])
        pairs = (has_answers & is_held_out[:, None]).nonzero()
        sample, person = pairs[torch.randperm(len(pairs), generator=generator)[: MOST_SAMPLES // 2]].T
        return replace(weighing, answer_model=answer_model), answered_samples(
            seen.take(sample), answers[sample, person]
        )

    generator = torch.Generator().manual_seed(0)
    is_in_first_half = (torch.randperm(len(seen), generator=generator) % 2 == 0).to(classes.device)
    panels = [panel(is_in_first_half), panel(~is_in_first_half)]
    trust = fit_trust(panels)
    stops = count_stops([(replace(of_half, trust=trust), held_out) for of_half, held_out in panels])
    fitted = FittedTrust(
        weighing.answer_model.updated(answers, labels, classes), AnswerSource.RECORDED, samples, trust, stops
    )
    return export.with_trust(fitted, export.description["answers"]["target_accuracy"]), notes
