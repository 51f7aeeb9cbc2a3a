"""Cutting a trained run to a concept budget, as a folder with `model.safetensors` and `model.json`."""

import csv
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal, Self

import safetensors.torch
from torch import Tensor

from cbmcore.built_in import MODELS
from cbmcore.config.errors import UserError
from cbmcore.evaluation.curves import stopping_rule
from cbmcore.evaluation.curves.questions import stopping_confidence
from cbmcore.evaluation.outputs.details import class_table, column_names
from cbmcore.exporting.figures import AS_FACTS, ScoredSamples
from cbmcore.exporting.model_card import model_card
from cbmcore.exporting.phrases import with_clip_as_backbone, with_phrases_as_concepts
from cbmcore.exporting.trust_record import FittedTrust
from cbmcore.exporting.weights import Weights
from cbmcore.models.baselines.phrases import PhraseModel
from cbmcore.models.bottleneck_model import NestedConfig
from cbmcore.models.encoders.hub_encoders import tokeniser_of
from cbmcore.models.protocol import ConceptModel
from cbmcore.store.output import Output, committed_file
from cbmcore.store.privacy import shareable
from cbmcore.store.spreadsheets import defused
from cbmcore.training.config import within
from cbmcore.training.decision_rule import DecisionRule
from cbmcore.training.network import Blueprint, Network
from cbmcore.training.upgrades import FORMAT_VERSION, upgraded, upgraded_decisions, upgraded_tensors

TENSORS = "model.safetensors"
DESCRIPTION = "model.json"
TOKENISER = "tokenizer.json"
CLASS_TABLE = "class_table.csv"
MODEL_CARD = "MODEL_CARD.md"
ONNX = "model.onnx"

_FACTS = ("class_counts", "subject_counts", "not_learnt")
TrustMode = Literal["weighed", "full"]


def files_of_export(folder: Path) -> list[Path]:
    return [folder / name for name in (TENSORS, DESCRIPTION, TOKENISER, CLASS_TABLE, MODEL_CARD, ONNX)]


class NeedsData(UserError):
    """The stored weights lack something that an export needs, which can be fitted again from the run's data."""


@dataclass(frozen=True)
class Export:
    """The contents of an exported model's folder."""

    description: dict[str, Any]
    """What `model.json` holds."""
    tensors: dict[str, Tensor]
    tokeniser: str = ""
    """For a model of text."""
    class_table: str = ""
    """CSV, for people to read: what the model believes of each class's concepts, if it holds such a table."""

    @property
    def budget(self) -> int:
        return len(self.description["concepts"])

    def with_trust(self, fitted: FittedTrust, target_accuracy: float) -> Self:
        """Return an export that weighs answers so. The scores that took them as facts no longer describe it."""
        scores = {name: value for name, value in self.description["test_scores"].items() if name not in AS_FACTS}
        description = self.description | {"answers": fitted.description(target_accuracy), "test_scores": scores}
        tensors = {f"answers.{name}": tensor for name, tensor in fitted.to_tensors().items()}
        return replace(self, description=description, tensors=self.tensors | tensors)

    def write(self, folder: Path, overwrite: bool = False, onnx: bytes = b"") -> None:
        tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in self.tensors.items()}
        files = {TENSORS: safetensors.torch.save(tensors)}
        files[DESCRIPTION] = json.dumps(self.description, indent=1, ensure_ascii=False).encode()
        files[MODEL_CARD] = model_card(self.description, "familiarity.mean" in tensors, bool(onnx)).encode()
        optional = {TOKENISER: self.tokeniser.encode(), CLASS_TABLE: self.class_table.encode(), ONNX: onnx}
        files |= {name: data for name, data in optional.items() if data}
        Output(overwrite).write_folder(folder, files, stale=optional)

    @classmethod
    def read(cls, folder: Path) -> Self:
        description = json.loads(committed_file(folder, DESCRIPTION).read_text("utf-8-sig"))
        version = description["format_version"]
        if version > FORMAT_VERSION:
            raise ValueError("it was written by a newer cbmsweep, so upgrade")
        description = upgraded(description, version)
        encoders = [part["encoder"] for part in (description, *description.get("parts", ()))]
        reads_text = any(encoder and encoder["reads"] == "text" for encoder in encoders)
        tokeniser = committed_file(folder, TOKENISER).read_text("utf-8") if reads_text else ""
        tensors = safetensors.torch.load_file(committed_file(folder, TENSORS))
        return cls(description, upgraded_tensors(tensors, description, version), tokeniser)


def cut_to_budget(
    weights: Weights,
    budget: int | None,
    target_accuracy: float,
    provenance: dict[str, Any],
    scored: ScoredSamples | None = None,
    trust: TrustMode = "weighed",
) -> Export:
    """Keep the first `budget` concepts, or all, and set how answers count and when asking stops."""
    kind = MODELS[weights.blueprint.model.name]
    trained_top = len(weights.blueprint.concepts)
    scorer = None
    if issubclass(kind, PhraseModel):
        weights = with_phrases_as_concepts(weights)
        if kind.reads_side_inputs:
            weights, scorer = with_clip_as_backbone(weights)
    elif kind.no_concepts and not weighs_answers(weights.blueprint, trust):
        raise UserError(f"{weights.blueprint.model.name} can't take answers as facts: {kind.no_concepts}.")
    blueprint = weights.blueprint
    network = Network(blueprint, load_weights=False)
    network.load_state_dict(weights.network)
    model = network.model
    top = model.levels[-1]
    budget = top if budget is None else budget
    if budget not in (range(1, top + 1) if model.any_level else model.levels):
        offered = f"any from 1 to {top}" if model.any_level else ", ".join(map(str, model.levels))
        raise UserError(f"This run has no head for a budget of {budget}. It has: {offered}.")

    small = _truncated(blueprint, model.levels, budget)
    # A prefix of concepts is a leading slice of every tensor that has a concept axis.
    tensors = {
        f"network.{name}": weights.network[name][tuple(map(slice, tensor.shape))]
        for name, tensor in Network(small, load_weights=False).state_dict().items()
    }
    if blueprint.backbone.frozen and blueprint.reads != "features":
        frozen = scorer or blueprint.build_frozen()
        tensors |= {f"frozen.{name}": tensor for name, tensor in frozen.state_dict().items()}

    tensors |= {
        name: tensor for name, tensor in weights.validation.items() if name.startswith(("familiarity.", "seen"))
    }

    description = {"format_version": FORMAT_VERSION, **small.to_json(), "provenance": provenance}
    description |= {key: shareable(description[key]) for key in ("backbone", "model", "provenance")}
    description["clip"] = scorer and scorer.architecture
    for part in (description, *description["parts"]):
        if part["encoder"]:  # A prompt is part of the model, whatever it looks like.
            part["encoder"] = shareable(part["encoder"]) | {"prompt": part["encoder"]["prompt"]}
    description |= _fitted_on_validation(weights, model, budget, target_accuracy)
    description |= _facts_of_the_data(weights, budget)
    level = trained_top if budget == top else budget
    description |= _test_results(scored or ScoredSamples(), level, trained_top, blueprint, provenance.get("void", ()))
    tokeniser = next((tokeniser_of(part.backbone.name) for part in blueprint.each_input if part.reads == "text"), "")
    export = Export(description, tensors, tokeniser, _class_table_csv(model))
    if not weighs_answers(blueprint, trust):
        return export
    fitted = weights.fitted_trust(budget)
    if fitted is None:
        raise NeedsData(f"This run's weights don't say how to weigh answers on {budget} concepts.")
    return export.with_trust(fitted, target_accuracy)


def weighs_answers(blueprint: Blueprint, trust: TrustMode) -> bool:
    """Return whether an export weighs answers.

    Only a class has evidence for it. A continuous target takes answers as facts, and CLIP's phrases take none.
    """
    has_phrases = issubclass(MODELS[blueprint.model.name], PhraseModel)
    return trust == "weighed" and blueprint.target.kind != "continuous" and not has_phrases


def _fitted_on_validation(weights: Weights, model: ConceptModel, budget: int, target_accuracy: float) -> dict[str, Any]:
    """Return the description's entries that were fitted on validation.

    Weights of format 1 or 2 hold only what the stopping rule needs.
    """
    stored = weights.validation
    found: dict[str, Any] = dict.fromkeys(("stopping_rule", "interview", "operating_point", "calibration", "answers"))
    if model.is_classifier and not model.no_concepts:
        plan = stopping_rule.stages(model, budget)
        thresholds = stopping_rule.calibrate(weights.outcomes(plan), target_accuracy)
        stages = [{"checked": k, "head": head, "threshold": t} for (k, head), t in zip(plan, thresholds, strict=True)]
        found["stopping_rule"] = {"target_accuracy": target_accuracy, "stages": stages}
    asked = within(stored, "asked")
    if asked and budget == model.levels[-1]:
        policy = next(iter(asked)).partition(".")[0]
        confidence = stopping_confidence(stopping_rule.Outcomes(**within(asked, policy)), target_accuracy)
        found["interview"] = {"policy": policy, "confidence": confidence}
    return found | _decisions(weights, budget)


def _decisions(weights: Weights, budget: int) -> dict[str, Any]:
    """Return the entries `operating_point` and `calibration`."""

    def by_head(name: str) -> dict[str, Any]:
        return {head: t.tolist() for head, t in within(weights.validation, name).items() if int(head) <= budget}

    stored = weights.validation
    temperatures = by_head("temperature")
    positive = weights.blueprint.target.values[int(stored["positive"])] if "positive" in stored else None
    if "offsets" in stored:
        point = {"positive": positive, "log_odds": stored[f"threshold.{budget}"].item()} if positive else None
        calibration = {"temperatures": temperatures, "offsets": stored["offsets"].tolist()}
        return upgraded_decisions(point, calibration, weights.blueprint.target.values)
    rules = by_head("rule")
    if rules:
        names = [field.name for field in fields(DecisionRule)[1:]]
        heads = {head: dict(zip(names, values, strict=True)) for head, values in rules.items()}
        return {"operating_point": {"positive": positive, "heads": heads, "sets_stops": True}}
    return {"calibration": {"temperatures": temperatures, "offsets": by_head("offsets")}} if temperatures else {}


def _facts_of_the_data(weights: Weights, budget: int) -> dict[str, Any]:
    stored = {name: weights.validation[name].tolist() for name in _FACTS if name in weights.validation}
    sizes = {"classes": stored.get("class_counts"), "subjects": stored.get("subject_counts")}
    pairs = zip(weights.blueprint.concepts[:budget], stored.get("not_learnt", ()), strict=False)
    not_learnt = [concept.name for concept, is_not_learnt in pairs if is_not_learnt]
    return {"split_sizes": sizes if sizes["classes"] else None, "not_learnt": not_learnt}


def _test_results(
    scored: ScoredSamples, level: int, top: int, blueprint: Blueprint, void: Sequence[str]
) -> dict[str, Any]:
    """Return what the test split says of the head at `level`. Void results say nothing."""
    warnings = [f"Its results are void, so it has no scores. {' '.join(void)}"] if void else []
    scored = ScoredSamples() if void else scored
    if not scored.beats_a_constant(top, len(blueprint.target.values)):
        constant = "the same class" if blueprint.target.values else "the mean"
        warnings.append(f"On its test split, it is no better than always answering {constant}, beyond chance.")
    figures = scored.figures(level)
    samples = {"samples": scored.values["samples", top]} if figures else {}
    return {
        "test_scores": {name: figure.value for name, figure in figures.items()} | samples,
        "test_intervals": {name: figure[1:] for name, figure in figures.items()},
        "test_subgroups": scored.subgroup_figures(level),
        "warnings": warnings,
    }


def _class_table_csv(model: ConceptModel) -> str:
    table = class_table(model)
    if table is None:
        return ""
    rows = [[name, *values.round(4)] for name, values in zip(model.problem.target.values, table, strict=True)]
    text = io.StringIO()
    csv.writer(text).writerows(map(defused, row) for row in [["class", *column_names(model)], *rows])
    return text.getvalue()


def _truncated(blueprint: Blueprint, levels: tuple[int, ...], budget: int) -> Blueprint:
    changes: dict[str, Any] = {"extra_loss": ""}
    if isinstance(blueprint.model, NestedConfig):
        below = [level for level in levels if level < budget]
        nesting = "-".join(map(str, [*below, budget]))
        changes |= {"nesting": nesting, "level_weights": "uniform"}
    return replace(blueprint, model=blueprint.model.model_copy(update=changes), concepts=blueprint.concepts[:budget])
