"""Preparing a model of CLIP phrases for its export, in which the phrases are its concepts."""

from dataclasses import replace

import torch

from cbmcore.config.errors import UserError
from cbmcore.data.clip import PhraseScorer, pretrained_scorer
from cbmcore.data.dataset import Variable
from cbmcore.exporting.weights import Weights
from cbmcore.models.baselines.phrases import PhrasesConfig


def with_phrases_as_concepts(weights: Weights) -> Weights:
    """Return the weights with the phrases as their concepts. Phrases with no stored name are numbered."""
    blueprint = weights.blueprint
    count = weights.blueprint.side_inputs
    names = blueprint.side_names or [f"phrase {number}" for number in range(1, count + 1)]
    concepts = tuple(Variable(name, "continuous") for name in names)
    unscaled = {"model.columns.mean": torch.zeros(count), "model.columns.std": torch.ones(count)}
    by_head = ("temperature", "offsets", "threshold", "rule")
    of_the_head = {f"{name}.{len(blueprint.concepts)}": f"{name}.{count}" for name in by_head}
    validation = {of_the_head.get(name, name): tensor for name, tensor in weights.validation.items()}
    model = blueprint.model.model_copy(update={"top_k": None})
    return Weights(replace(blueprint, model=model, concepts=concepts), weights.network | unscaled, validation)


def with_clip_as_backbone(weights: Weights) -> tuple[Weights, PhraseScorer]:
    """Replace the backbone by CLIP's cosines, for a model that predicts from those and never read features."""
    blueprint = weights.blueprint
    config = weights.blueprint.model
    count = weights.blueprint.side_inputs
    assert isinstance(config, PhrasesConfig)
    if config.similarities:
        raise UserError(f"{config.name} read model.similarities, so it can't score a new image. Use model.phrases.")
    if not blueprint.side_names:
        raise UserError("These weights lack their phrases. Run the study again, which retrains nothing.")
    assert blueprint.preprocessing is not None
    scorer, preprocessing = pretrained_scorer(list(blueprint.side_names), config.clip)
    preprocessing = replace(preprocessing, decoding=blueprint.preprocessing.decoding)
    blueprint = replace(blueprint, preprocessing=preprocessing, vector_size=count, precision="fp32")
    unscaled = {"vector_mean": torch.zeros(count), "vector_std": torch.ones(count)}
    return Weights(blueprint, weights.network | unscaled, weights.validation), scorer
