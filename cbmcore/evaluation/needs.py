"""What a metric or a policy may need of the data or the model. Without it, its cell reads n/a."""

from collections.abc import Iterable
from enum import StrEnum

from cbmcore.config.errors import unknown
from cbmcore.data.dataset import Dataset, Variable
from cbmcore.data.inputs import input_kind
from cbmcore.models.baselines.phrases import PhrasesConfig
from cbmcore.models.protocol import ConceptModel, ModelConfig
from cbmcore.training.observed import Observed


class Need(StrEnum):
    """Something that a metric or a policy requires of the data or the model."""

    CLASSES = "classes"
    TWO_CLASSES = "two_classes"
    ORDERED_CLASSES = "ordered_classes"
    CONTINUOUS_TARGET = "continuous_target"
    CONCEPTS = "concepts"
    """The model predicts the dataset's concepts."""
    CONCEPT_CODES = "concept_codes"
    """The model's representation has a code for each of the dataset's concepts."""
    DISCRETE_CONCEPTS = "discrete_concepts"
    CONTINUOUS_CONCEPTS = "continuous_concepts"
    TASK_NUISANCES = "task_nuisances"
    UNRELATED_NUISANCES = "unrelated_nuisances"
    SECOND_LABELS = "second_labels"
    ANSWER_RATES = "answer_rates"
    ONE_IMAGE = "one_image"
    LINEAR_HEAD = "linear_head"
    LEARNED_POLICY = "learned_policy"
    SCALAR_CODES = "scalar_codes"
    ANSWER_CHANCES = "answer_chances"
    """The model gives the chance of each answer in each class."""


def checked_needs(names: Iterable[str]) -> tuple[Need, ...]:
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        if name not in list(Need):
            raise unknown("need", name, list(Need))
    return tuple(map(Need, names))


def unmet_needs(
    dataset: Dataset, concepts: Iterable[Variable], model: type[ConceptModel], config: ModelConfig
) -> dict[str, str]:
    """The needs that a model with these concepts can't meet on this data, each with the reason."""
    continuous = {concept.kind == "continuous" for concept in concepts}
    related = {nuisance.task_related for nuisance in dataset.nuisances}
    is_linear = model.offers("head_weights") and not getattr(config, "head_hidden", 0)
    checks = [
        (Need.CLASSES, dataset.is_classification, "the target is continuous"),
        (Need.TWO_CLASSES, len(dataset.target.values) == 2, "the target hasn't two classes"),
        (Need.ORDERED_CLASSES, bool(dataset.class_order), "the target hasn't `kind: ordinal`"),
        (Need.ANSWER_CHANCES, model.offers("answer_chances"), "it has no joint distribution of concepts and class"),
        (Need.CONTINUOUS_TARGET, not dataset.is_classification, "the target is a class"),
        (Need.CONCEPTS, not model.no_concepts, model.no_concepts),
        (Need.CONCEPT_CODES, not isinstance(config, PhrasesConfig), "its codes are phrases, which match no concept"),
        (Need.DISCRETE_CONCEPTS, False in continuous, "every concept is continuous"),
        (Need.CONTINUOUS_CONCEPTS, True in continuous, "no concept is continuous"),
        (Need.TASK_NUISANCES, True in related, "the data has no such nuisance"),
        (Need.UNRELATED_NUISANCES, False in related, "the data has no such nuisance"),
        (Need.SECOND_LABELS, dataset.recorded_answers is not None, "the data has no recorded answers"),
        (Need.ANSWER_RATES, dataset.answer_rates is not None, "the data has no answer rates"),
        (Need.ONE_IMAGE, input_kind(dataset.inputs) == "images", "its input isn't one image"),
        (Need.LINEAR_HEAD, is_linear, "its head isn't linear in the concepts"),
        (Need.LEARNED_POLICY, model.offers("learned_scores"), "it learns no policy"),
        (Need.SCALAR_CODES, not model.has_vector_codes, "it has a vector for each concept"),
    ]
    return {need: reason for need, is_met, reason in checks if not is_met}


def are_met(needs: Iterable[str], seen: Observed) -> bool:
    """Whether a trained model meets these needs on one split. `concepts` also needs some concept to be known there."""
    model = seen.model
    unmet = unmet_needs(seen.dataset, model.problem.concepts, type(model), model.config)
    return all(need not in unmet and (need != Need.CONCEPTS or seen.is_correctable) for need in needs)
