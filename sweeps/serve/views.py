"""What the page is told, as JSON: of the model once, and of a sample after each answer."""

import base64
from dataclasses import dataclass
from typing import Any

import numpy as np

from cbmcore.config.errors import UserError
from cbmcore.exporting.inference import Encoded
from cbmcore.exporting.maps import why_no_maps
from cbmcore.exporting.prediction import ConceptReading, Prediction, shown
from cbmcore.exporting.predictor import Predictor
from cbmcore.exporting.preparation import PreparedSample, Sample
from cbmcore.exporting.trust_record import out_of_reach
from sweeps.serve.journal import Sheet
from sweeps.serve.pile import headers_of
from sweeps.serve.questions import LABEL, Question, Questionnaire

Json = dict[str, Any]
_LIKELIEST = 5
_MOST_FEATURES = 200


@dataclass(frozen=True)
class Case:
    """One sample, ready to be shown."""

    key: str
    name: str
    sample: Sample
    encoded: Encoded
    own_sheets: dict[str, Sheet]
    """The labels that its table came with, by rater."""


class Views:
    """Describes a model and its samples to the page.

    If `is_blind`, nothing that could lead a person leaves the server before they have answered that very question:
    neither the model's guess, nor the table's own label.
    """

    def __init__(self, model: Predictor, questionnaire: Questionnaire, is_blind: bool) -> None:
        self._model = model
        self._questionnaire = questionnaire
        self._is_blind = is_blind

    def of_model(self) -> Json:
        answers = self._model.description["answers"]
        trust = "Your answers are taken as facts."
        if answers:
            trust = "Your answers are weighed as evidence, so one slip doesn't decide the class."
        return {
            "inputs": [{"name": part.name, "reads": part.reads} for part in self._model.preparer.parts],
            "is_blind": self._is_blind,
            "has_maps": not why_no_maps(self._model.deployed),
            "target": _question(self._questionnaire.target),
            "concepts": [_question(question) for question in self._questionnaire.concepts],
            "warnings": self._model.description["warnings"],
            "trust": f"{trust} {out_of_reach(answers)}".strip(),
        }

    def of_case(self, case: Case) -> Json:
        """Return what stays the same while a person answers."""
        model = self._model
        concepts = self._questionnaire.concepts
        if not self._is_blind:
            by_name = {question.variable.name: question for question in concepts}
            concepts = [by_name[reading.name] for reading in model.predict(case.encoded).by_influence()]
        images = []
        text = ""
        features = []
        for place, (part, given) in enumerate(model.preparer.split(case.sample)):
            if part.reads == "images":
                images.append({"place": place, "name": part.name, "is_present": given is not None})
            elif part.reads == "text":
                text = str(given or "")
            else:
                values = np.asarray(given, float)[:_MOST_FEATURES].tolist()
                for header, value in zip(headers_of(model, part), values, strict=False):
                    features.append([header.partition(":")[2], "empty" if np.isnan(value) else shown(value)])
        return {
            "key": case.key,
            "name": case.name,
            "images": images,
            "text": text,
            "is_cut": case.encoded.is_cut,
            "features": features,
            "order": [question.column for question in concepts],
        }

    def of_answers(self, case: Case, sheet: Sheet) -> Json:
        """Return a person's saved answers, and what the model makes of them."""
        corrections = self._questionnaire.corrections(sheet)
        prediction = self._model.predict(case.encoded, corrections)

        def is_revealed(column: str) -> bool:
            return not self._is_blind or column in sheet

        largest_effect = max(abs(concept.contribution or 0) for concept in prediction.concepts)
        readings = {}
        for question, reading in zip(self._questionnaire.concepts, prediction.concepts, strict=True):
            if is_revealed(question.column) and not prediction.unfamiliar:
                readings[question.column] = _reading(reading)
                if is_revealed(LABEL) and abs(reading.contribution or 0) > largest_effect / 4:
                    readings[question.column] += _effect(reading, is_class=bool(prediction.probabilities))
        own: dict[str, list[list[str]]] = {}
        for rater, own_sheet in case.own_sheets.items():
            for column in filter(is_revealed, own_sheet):
                own.setdefault(column, []).append([rater, own_sheet[column]])
        return {
            "key": case.key,
            "answers": sheet,
            "own": own,
            "is_unfamiliar": prediction.unfamiliar,
            "guess": _guess(prediction) if is_revealed(LABEL) and not prediction.unfamiliar else None,
            "readings": readings,
            "question": self._next_question(case, sheet, prediction),
        }

    def of_map(self, prepared: PreparedSample, column: str, sheet: Sheet) -> Json:
        """Return where the model sees a concept, as a picture for each view in which it has a clear place."""
        question = self._questionnaire.by_column.get(column)
        if question is None or (self._is_blind and column not in sheet):
            raise UserError("That has no map yet.")
        maps = self._model.maps_of_prepared(prepared, [question.variable.name])
        pictures = [base64.b64encode(found.png()).decode() for found in maps if found.heat is not None]
        return {"pictures": [f"data:image/png;base64,{picture}" for picture in pictures]}

    def _next_question(self, case: Case, sheet: Sheet, prediction: Prediction) -> str | None:
        """Return the column of the concept to ask for. A blind person gets them in their fixed order."""
        concepts = self._questionnaire.concepts
        if prediction.unfamiliar:
            return None
        if self._is_blind:
            return next((question.column for question in concepts if question.column not in sheet), None)
        if prediction.is_sure:
            return None
        answered = {question.variable.name for question in concepts if question.column in sheet}
        name = self._model.question_after(case.encoded, self._questionnaire.corrections(sheet), answered)
        return next((question.column for question in concepts if question.variable.name == name), None)


def _question(question: Question) -> Json:
    return {
        "column": question.column,
        "text": question.text,
        "note": question.note,
        "kind": question.variable.kind,
        "choices": question.choices,
    }


def _guess(prediction: Prediction) -> Json:
    likeliest = sorted(prediction.probabilities.items(), key=lambda item: -item[1])[:_LIKELIEST]
    note = str(prediction.threshold or "")
    if not note and likeliest and likeliest[0][0] != prediction.label:
        note = "It gives this answer although another class is likelier, since it was set not to miss a rare class."
    return {"label": shown(prediction.label), "likeliest": likeliest, "note": note, "is_sure": prediction.is_sure}


def _reading(reading: ConceptReading) -> str:
    if reading.corrected:
        return ""
    if not reading.is_learnt:
        return "The model hasn't learnt this. "
    confidence = f" ({min(reading.confidence, 0.99):.0%})" if reading.confidence else ""
    return f"The model says {shown(reading.value)}{confidence}. "


def _effect(reading: ConceptReading, is_class: bool) -> str:
    is_positive = (reading.contribution or 0) > 0
    if is_class:
        return "That speaks for its guess." if is_positive else "That speaks against its guess."
    return "That raises its estimate." if is_positive else "That lowers its estimate."
