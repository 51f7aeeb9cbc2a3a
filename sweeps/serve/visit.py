"""One visitor's session at the correction page: the case in front of them, and what the page shows of it."""

import base64
import io
import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup, escape

from cbmcore.config.errors import UserError, unknown
from cbmcore.data.images.inputs import Region, open_image
from cbmcore.data.words import NUMBER
from cbmcore.exporting.prediction import shown
from cbmcore.exporting.predictor import Predictor
from cbmcore.exporting.preparation import Sample
from cbmcore.exporting.trust_record import out_of_reach
from sweeps.serve.answers import CANT_TELL, SampleAnswers
from sweeps.serve.pile import Case, LabellingQueue

_LIKELIEST = 5
_SIDE = 420
_MOST_FEATURES = 24


@cache
def _template() -> Template:
    def as_text(value: object) -> Markup:
        """Gradio reads `{`, `$` and `@` in a page as parts of a template."""
        return Markup(re.sub(r"[{}$@]", lambda found: f"&#{ord(found[0])};", escape(value)))

    loader = PackageLoader("sweeps.serve")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, finalize=as_text
    )
    environment.filters["shown"] = shown
    return environment.get_template("case.html")


@dataclass
class Visit:
    """A visitor's place. Only the answers on a pile are shared, through the saved table."""

    model: Predictor
    pile: LabellingQueue | None
    case: Case | None = None
    position: int = 0
    message: str = ""
    _unsaved: SampleAnswers = field(default_factory=SampleAnswers)
    _picture: str = ""
    _order: list[str] = field(default_factory=list)
    """The concepts, by their bearing on the case's first prediction. They keep their places while it is corrected."""

    def __post_init__(self) -> None:
        if self.pile:
            keys = [case.key for case in self.pile.cases]
            self.move(keys.index(self.pile.answers.latest) if self.pile.answers.latest in keys else 0)

    @property
    def said(self) -> SampleAnswers:
        return (
            self.pile.answers.said.get(self.case.key, SampleAnswers())
            if self.pile and self.case and self.case.key
            else self._unsaved
        )

    def move(self, step: int) -> None:
        if self.pile:
            self.position = min(max(self.position + step, 0), len(self.pile.cases) - 1)
            self._open(self.pile.cases[self.position])

    def give(self, sample: Sample) -> None:
        """A sample of the visitor's own. Its answers aren't saved."""
        self._open(Case(sample, self.model.encode(sample)))

    def _open(self, case: Case) -> None:
        self._picture = self._thumbnail(case.sample)
        self.case = case
        self._unsaved = SampleAnswers()
        self._order = [concept.name for concept in self.model.predict(case.encoded).by_influence()]

    def _thumbnail(self, sample: Sample) -> str:
        preprocessing = self.model.deployed.blueprint.preprocessing
        if not preprocessing:
            return ""
        image = open_image(sample if isinstance(sample, Region) else Path(str(sample)), preprocessing.decoding)
        image.thumbnail((_SIDE, _SIDE))
        image.info.clear()
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=88)
        return base64.b64encode(buffer.getvalue()).decode()

    def answer(self, concept: str | None, value: str | None) -> None:
        """As `SampleAnswers.note`. What the model can't take is refused before it is saved."""
        if self.case is None:
            return
        classes = self.model.deployed.blueprint.target.values
        if concept is not None and concept not in self.model.concept_names:
            raise unknown("concept", concept, self.model.concept_names)
        if concept is not None and value not in (None, CANT_TELL):
            self.model.predict_many([], {concept: value})
        elif concept is None and value is not None and classes and value not in classes:
            raise unknown("class", value, classes)
        elif concept is None and value is not None and not classes and not re.match(NUMBER, value):
            raise UserError(f"The target takes a number, not '{value}'.")
        if self.pile and self.case.key:
            self.pile.answers.add(self.case.key, concept, value)
        else:
            self._unsaved.note(concept, value)

    def html(self) -> str:
        """The message is shown once."""
        message = self.message or (self.pile.answers.problem if self.pile else "")
        self.message = ""
        always = {"message": message, "warnings": self.model.description["warnings"], "case": self.case}
        return _template().render(always | (self._facts(self.case) if self.case else {}))

    def _facts(self, case: Case) -> dict[str, Any]:
        blueprint = self.model.deployed.blueprint
        said = self.said
        corrections = {name: value for name, value in said.corrections.items() if name in self.model.concept_names}
        prediction = self.model.predict(case.encoded, corrections)
        vector = np.asarray(case.sample, float).tolist() if self.model.reads == "features" else []
        return {
            "prediction": prediction,
            "said": said,
            "picture": self._picture,
            "text": case.sample if self.model.reads == "text" else "",
            "is_cut": self.model.is_cut(case.sample),
            "features": list(zip(blueprint.input_names, vector[:_MOST_FEATURES], strict=False)),
            "likeliest": sorted(prediction.probabilities.items(), key=lambda item: -item[1])[:_LIKELIEST],
            "classes": blueprint.target.values,
            "variables": {concept.name: concept for concept in blueprint.concepts},
            "readings": {reading.name: reading for reading in prediction.concepts},
            "groups": self._groups(),
            "question": self.model.next_question(case.encoded, corrections, said.concepts),
            "is_sure": prediction.is_sure,
            "weighs_answers": bool(self.model.description["answers"]),
            "out_of_reach": out_of_reach(self.model.description["answers"]),
            "pile": self.pile if case.key else None,
            "position": self.position,
        }

    def _groups(self) -> dict[str, list[str]]:
        """Concepts without a group share the one called by the empty name."""
        group_of = {concept.name: concept.group for concept in self.model.deployed.blueprint.concepts}
        groups: dict[str, list[str]] = {}
        for name in self._order:
            groups.setdefault(group_of[name], []).append(name)
        return groups
