"""A trained run as one file: enough to evaluate it again, or to export it without its data."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from cbmcore.data.dataset import SPLITS, Dataset
from cbmcore.data.exposure import Exposure
from cbmcore.data.splits import places, strata
from cbmcore.evaluation.curves import stopping_rule
from cbmcore.evaluation.experts.temperature import Calibration
from cbmcore.evaluation.experts.trust import AssumedPeople, count_stops
from cbmcore.evaluation.outputs.details import not_learnt
from cbmcore.exporting.asking import best_interview
from cbmcore.exporting.familiarity import MOST_ROWS, Familiarity
from cbmcore.exporting.trust_record import FittedTrust
from cbmcore.models.baselines.phrases import PhraseModel
from cbmcore.models.protocol import ConceptModel
from cbmcore.training.config import RunConfig, within
from cbmcore.training.network import Blueprint
from cbmcore.training.observed import Observed
from cbmcore.training.run import Run
from cbmcore.training.tensor_file import read_tensor_file, tensor_file_bytes
from cbmcore.training.upgrades import upgraded, upgraded_tensors

_MOST_ROWS = 5000
R = TypeVar("R", bound=Run)


@dataclass(frozen=True)
class Weights:
    """The contents of a run's weights file."""

    blueprint: Blueprint
    network: dict[str, Tensor]
    validation: dict[str, Tensor]
    """What an export sets on validation, which it can't do without the data.

    - `CHECKED.HEAD.confidence` and `.right`: the stopping rule's outcomes, for every budget.
    - `asked.POLICY.confidence` and `.right`: the same for the best policy of single questions.
    - `temperature.HEAD` and `offsets.HEAD`: the calibration of more than two classes.
    - `rule.HEAD` and `positive`: the fields of `DecisionRule`, for two classes.
    - `answers.HEAD.*`: how that head weighs a person's answers, as `FittedTrust` holds it.
    - `familiarity.*`: the fields of `Familiarity`.
    - `seen` and `seen_subjects`: a hash of each training and validation input, and of their subjects' names.
    - `trained` and `trained_subjects`: the same of the training split alone.
    - `class_counts` and `subject_counts`: by split.
    - `not_learnt`: a mask of the concepts.
    """

    @classmethod
    def of(cls, run: Run, validation: Observed | None = None, budget: int | None = None) -> Self:
        """Collect a trained run's weights, and fit what an export needs on validation.

        It needs no other worker if `validation` is given. `budget` is a further size to fit the trust for.
        """
        validation = validation or run.observe("val")
        model = run.model
        familiarity = Familiarity.fit(*_features_of_every_class(run, "train"), *_features_of_every_class(run, "val"))
        tensors = {f"familiarity.{name}": value for name, value in vars(familiarity).items()}
        tensors |= _data_tensors(run.dataset, run.exposure)
        if validation.is_correctable:
            tensors["not_learnt"] = torch.from_numpy(not_learnt(validation))
        if model.is_classifier:
            tensors |= _calibration_tensors(validation)
        if model.is_classifier and not model.no_concepts:
            tensors |= _stopping_tensors(validation.labelled())
        if model.is_classifier and not isinstance(model, PhraseModel):
            tensors |= _trust_tensors(validation, [size for size in _budgets(model) if size in (*model.levels, budget)])
        return cls(run.network.blueprint, run.network.state_dict(), tensors)

    def restore(self, config: RunConfig, dataset: Dataset, seed: int, kind: type[R]) -> R:
        """Rebuild the run that these weights came from, with the concept order and input pipeline that it had."""
        run = kind(config, dataset, seed, trained=self.blueprint)
        run.network.load_state_dict(self.network)
        run.inherited_exposure = self.exposure if config.train.start_from else None
        return run

    @property
    def exposure(self) -> Exposure | None:
        """The data that shaped these weights. Format 3 doesn't tell train from validation, and earlier ones lack it."""
        if "seen" not in self.validation:
            return None
        seen = self.validation["seen"]
        subjects = self.validation.get("seen_subjects", seen[:0])
        trained = self.validation.get("trained", seen)
        trained_subjects = self.validation.get("trained_subjects", subjects)
        return Exposure(trained.numpy(), trained_subjects.numpy(), seen.numpy(), subjects.numpy())

    @property
    def lacks_its_rule(self) -> bool:
        """Whether it has two classes, and was stored before risks were calibrated with an intercept."""
        return len(self.blueprint.target.values) == 2 and not within(self.validation, "rule")

    def fitted_trust(self, budget: int) -> FittedTrust | None:
        """Return how the head of this size weighs answers.

        It is None for weights of format 3 or earlier, and for a size that a shared head wasn't trained at.
        """
        tensors = within(self.validation, f"answers.{budget}")
        return FittedTrust.from_tensors(tensors, self.blueprint.concepts[:budget]) if tensors else None

    def outcomes(self, plan: list[tuple[int, int]]) -> stopping_rule.Outcomes:
        confidence = torch.stack([self.validation[f"{k}.{head}.confidence"] for k, head in plan])
        right = torch.stack([self.validation[f"{k}.{head}.right"] for k, head in plan])
        return stopping_rule.Outcomes(confidence, right)

    def to_bytes(self) -> bytes:
        tensors = {
            f"{part}.{name}": tensor
            for part in ("network", "validation")
            for name, tensor in getattr(self, part).items()
        }
        return tensor_file_bytes(tensors, self.blueprint.to_json())

    @classmethod
    def from_bytes(cls, data: bytes, name: str) -> Self:
        tensors, header, version = read_tensor_file(data, name)
        header = upgraded(header, version)
        tensors = upgraded_tensors(tensors, header, version)
        return cls(Blueprint.from_json(header), within(tensors, "network"), within(tensors, "validation"))


def _budgets(model: ConceptModel) -> Sequence[int]:
    return range(1, model.levels[-1] + 1) if model.any_level else model.levels


def _subsample(seen: Observed) -> Observed:
    return seen.take(torch.randperm(len(seen), generator=torch.Generator().manual_seed(0))[:_MOST_ROWS])


def _features_of_every_class(run: Run, split: str) -> tuple[Tensor, Tensor]:
    """Return the features and the classes of some rows. The classes take turns, so that a rare one is whole."""
    classes = strata(run.dataset)[run.dataset.rows(split)]
    index = np.argsort(places(classes, [0])[0], kind="stable")[:MOST_ROWS]
    features = run.features_alone(split, torch.from_numpy(index), run.model.reads_side_inputs)
    return features, torch.from_numpy(classes[index]).to(features.device)


def _data_tensors(dataset: Dataset, exposure: Exposure) -> dict[str, Tensor]:
    classes = max(len(dataset.target.values), 1)
    splits = list(map(dataset.rows, SPLITS))
    arrays = {name: hashes for name, hashes in vars(exposure).items() if len(hashes)}
    arrays["class_counts"] = np.stack([np.bincount(strata(dataset)[rows], minlength=classes) for rows in splits])
    if dataset.subject_hashes is not None and dataset.groups is not None:
        arrays["subject_counts"] = np.array([len(np.unique(dataset.groups[rows])) for rows in splits])
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _calibration_tensors(validation: Observed) -> dict[str, Tensor]:
    sample = _subsample(validation)
    tensors: dict[str, Tensor] = {}
    for head in _budgets(validation.model):
        rule = validation.rule(head)
        if rule:
            positive, *fields = astuple(rule)
            tensors |= {"positive": torch.tensor(positive), f"rule.{head}": torch.tensor(fields, dtype=torch.double)}
        else:
            calibration = Calibration.fit(sample, head)
            tensors[f"temperature.{head}"] = torch.tensor(calibration.temperature)
            tensors[f"offsets.{head}"] = calibration.offsets
    return tensors


def _trust_tensors(validation: Observed, levels: list[int]) -> dict[str, Tensor]:
    people = AssumedPeople(validation)
    tensors: dict[str, Tensor] = {}
    for level in levels:
        weighing, samples = people.panel(level)
        stops = count_stops([(weighing, samples)])
        fitted = FittedTrust(weighing.answer_model, people.source, people.real_samples, weighing.trust, stops)
        tensors |= {f"answers.{level}.{name}": tensor for name, tensor in fitted.to_tensors().items()}
    return tensors


def _stopping_tensors(validation: Observed) -> dict[str, Tensor]:
    model = validation.model
    sample = _subsample(validation)
    tensors: dict[str, Tensor] = {}
    for k, head in sorted({stage for budget in _budgets(model) for stage in stopping_rule.stages(model, budget)}):
        confidence, right = stopping_rule.outcomes(sample, [(k, head)])
        tensors |= {f"{k}.{head}.confidence": confidence[0], f"{k}.{head}.right": right[0]}
    policy, asked = best_interview(sample)
    return tensors | {f"asked.{policy}.confidence": asked.confidence, f"asked.{policy}.right": asked.right}
