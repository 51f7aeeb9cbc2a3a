"""The part `baselines`: the commonest class, a linear probe on the features, and a classifier on the true concepts.

They tell a weak model from weak features or weak concepts. Each is fitted on train and chosen on validation.
"""

import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cbmcore.config.digests import digest
from cbmcore.data.dataset import Dataset, numeric_concepts
from cbmcore.evaluation.metrics.concept_f1 import ConceptF1, commonest_values
from cbmcore.evaluation.metrics.operating_point import BINARY_SPECS, decision_measurements, ranking_measurements
from cbmcore.evaluation.metrics.task import balanced_accuracy, task_measurements
from cbmcore.evaluation.needs import Need
from cbmcore.evaluation.part import Context, Measurement, Part
from cbmcore.runtime.arrays import Array
from cbmcore.runtime.cache import cached_rows
from cbmcore.runtime.progress import PULSE
from cbmcore.store.specs import MetricSpec
from cbmcore.training.decision_rule import DecisionRule, margins
from cbmcore.training.observed import Observed
from cbmcore.training.operating_threshold import positive_subjects

_MOST_ROWS = 10_000
_STRENGTHS = (0.003, 0.03, 0.3)
_VERSION = 1
_FOREST = {"n_estimators": 50, "min_samples_leaf": 2, "max_leaf_nodes": 1000, "random_state": 0}


def _candidates(dataset: Dataset, with_forest: bool) -> Iterator[Any]:
    """Yield the scikit-learn models to try.

    One linear model comes several times, so that each fit starts from the last.
    """
    from sklearn import ensemble, linear_model

    weights = {"class_weight": "balanced" if dataset.is_unbalanced else None}
    if dataset.is_classification:
        linear = linear_model.LogisticRegression(max_iter=60, warm_start=True, **weights)
        yield from (linear.set_params(C=strength * (30 if with_forest else 1)) for strength in _STRENGTHS)
    else:
        yield from (linear_model.Ridge(1 / strength) for strength in _STRENGTHS)
    if with_forest and dataset.is_classification:
        yield ensemble.RandomForestClassifier(**_FOREST | weights)
    elif with_forest:
        yield ensemble.RandomForestRegressor(**_FOREST)


def _fitted_outputs(dataset: Dataset, inputs: list[Array], targets: list[Array], with_forest: bool) -> Array:
    """[val + scored, C] logits or numbers of the candidate that is best on validation. The lists start with train."""
    classes = len(dataset.target.values)
    validation = targets[1]
    rest = np.concatenate(inputs[1:])
    best: tuple[float, Array] = (-math.inf, np.empty(0))
    for model in _candidates(dataset, with_forest):
        PULSE.beat()
        with warnings.catch_warnings(action="ignore"):  # Of a fit that is still improving.
            model.fit(inputs[0], targets[0])
        if dataset.is_classification:
            outputs = np.full((len(rest), classes), -100.0)
            outputs[:, model.classes_] = np.log(model.predict_proba(rest) + 1e-30)
            right = outputs[: len(validation)].argmax(1) == validation
            weights = 1 / np.bincount(validation)[validation] if dataset.is_unbalanced else None
            merit = np.average(right, weights=weights)
        else:
            outputs = model.predict(rest)[:, None]
            merit = -np.square(outputs[: len(validation), 0] - validation).mean()
        best = max(best, (merit, outputs), key=lambda pair: pair[0])
    return best[1].astype(np.float32)


def _outputs(splits: list[Observed], inputs: list[Array], with_forest: bool) -> tuple[Tensor, ...]:
    """Return a baseline's outputs on validation and on the scored split. Most runs share them, so they are cached."""
    dataset = splits[0].dataset
    targets = [seen.truth.target.cpu().numpy() for seen in splits]
    rows = np.random.default_rng(0).permutation(len(targets[0]))[:_MOST_ROWS]
    inputs[0] = inputs[0][rows]
    targets[0] = targets[0][rows]
    if len(np.unique(targets[0])) < 2:
        return ()
    key = digest(*inputs, *targets, dataset.target.values, dataset.is_unbalanced, with_forest, _VERSION)
    fit = partial(_fitted_outputs, dataset, inputs, targets, with_forest)
    outputs = cached_rows(f"baselines/{key}.npy", len(inputs[1]) + len(inputs[2]), lambda: [fit()])
    return torch.tensor(outputs, device=splits[0].state.device).tensor_split([len(inputs[1])])


def _measured(seen: Observed, validation: Observed, on_validation: Tensor, output: Tensor) -> Iterator[Measurement]:
    top = len(seen.order)
    target = seen.truth.target
    dataset = seen.dataset
    if seen.model.outputs == 2:
        subjects = positive_subjects(dataset, validation.rows)
        promise = dataset.positive, dataset.wanted_sensitivity, subjects
        rule = DecisionRule.fit(on_validation, validation.truth.target, *promise)
        yield from ranking_measurements(margins(output, rule.positive), target == rule.positive, top)
        output = rule.decisive(output)
        yield from decision_measurements(output.argmax(1), target, rule.positive, top)
    yield task_measurements(seen, output, top)[0]
    if seen.model.is_classifier:
        yield balanced_accuracy(output.argmax(1), target, top)


def _baselines(seen: Observed, context: Context) -> Iterator[Measurement]:
    assert context.features is not None
    train = context.observe("train")
    validation = context.observe("val")
    dataset = seen.dataset
    target = train.truth.target
    constant = (
        target.bincount(minlength=seen.model.outputs).float() if seen.model.is_classifier else target.mean()[None]
    )
    outputs = {"majority": tuple(constant.expand(len(split), -1) for split in (validation, seen))}
    splits = [train, validation, seen]
    outputs["probe"] = _outputs(splits, [context.features(split.split).cpu().numpy() for split in splits], False)
    if seen.truth.known.any() and train.truth.known.any():
        splits[0] = train.labelled()
        concepts = sorted(seen.order)
        inputs = [numeric_concepts(dataset, split.rows, concepts, like=splits[0].rows) for split in splits]
        outputs["concepts"] = _outputs(splits, [values.astype(np.float32) for values in inputs], True)
    for name, pair in outputs.items():
        for measurement in _measured(seen, validation, *pair) if pair else ():
            yield replace(measurement, metric=f"{name}_{measurement.metric}")
    if seen.model.is_classifier and outputs["probe"] and "concepts" in outputs:
        looked_up = commonest_values(train)[outputs["probe"][1].argmax(1)]
        yield replace(ConceptF1.of(seen, looked_up).measurement(len(seen.order)), metric=_LOOKED_UP_F1.name)
    if seen.model.is_classifier:
        counts = seen.truth.target.unique(return_counts=True)[1].double()
        yield Measurement("balanced_samples", len(seen.order), len(counts) ** 2 / (1 / counts).sum().item())


_PLAIN = (
    MetricSpec("accuracy", unit="fraction", rate="over_samples", needs=(Need.CLASSES,)),
    MetricSpec("balanced_accuracy", unit="fraction", rate="over_classes", needs=(Need.CLASSES,)),
    MetricSpec("r2", unit="fraction", needs=(Need.CONTINUOUS_TARGET,)),
    MetricSpec("auroc", rate="over_classes", needs=(Need.TWO_CLASSES,)),
    *BINARY_SPECS,
)
_SPECS = [
    replace(spec, name=f"{name}_{spec.name}", part="baselines", is_objective=False)
    for name in ("majority", "probe", "concepts")
    for spec in _PLAIN
]
_LOOKED_UP_F1 = MetricSpec(
    "probe_concept_macro_f1",
    "baselines",
    "fraction",
    needs=(Need.CLASSES, Need.DISCRETE_CONCEPTS),
    rate="over_samples",
    is_objective=False,
)
_SPECS.append(_LOOKED_UP_F1)
_SPECS.append(MetricSpec("balanced_samples", "baselines", needs=(Need.CLASSES,), is_objective=False))
BASELINES = Part("baselines", _baselines, tuple(_SPECS), has_scores=True, stores_names=True)
