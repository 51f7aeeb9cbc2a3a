"""What the page asks about a sample, in words, and which answers it takes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from cbmcore.config.errors import UserError, unknown
from cbmcore.data.dataset import Variable
from cbmcore.data.recoding import code_of
from cbmcore.data.tables.description import CONCEPT
from cbmcore.data.words import HEDGES, MISSING, fold, same_value
from cbmcore.exporting.cases import trained_of
from cbmcore.exporting.predictor import Predictor

LABEL = "label"
CANT_TELL = ""
MOST_LETTERS = 100
_BINARY_ANSWERS = {1.0: "yes", 0.0: "no"} | {share: hedge for hedge, share in HEDGES.items()}


@dataclass(frozen=True)
class Question:
    """The class, or one concept, as the page asks for it."""

    column: str
    """The header under which its answers are saved."""
    variable: Variable
    text: str
    note: str = ""

    @property
    def choices(self) -> list[str]:
        """The answers that the model knows. Empty for a number."""
        return list(_BINARY_ANSWERS.values() if self.variable.kind == "binary" else self.variable.values)

    def understands(self, answer: str) -> bool:
        return code_of(answer, self.variable) is not None

    def spelling(self, answer: str) -> str:
        """Return an answer as the page spells it, such as `yes` for `TRUE`. An unknown one stays as it is."""
        code = code_of(answer, self.variable)
        if code is None or self.variable.kind == "continuous":
            return answer
        return _BINARY_ANSWERS[code] if self.variable.kind == "binary" else self.variable.values[int(code)]


class Questionnaire:
    """All the questions of one model."""

    def __init__(self, model: Predictor) -> None:
        self._model = model
        trained = trained_of(model)
        self.target = Question(LABEL, trained.target, "Class" if trained.target.values else in_words(trained.target))
        self.concepts: list[Question] = []
        for concept in trained.concepts:
            described = trained.cells_of(concept)
            text = described.question or f"{in_words(concept)}?"
            self.concepts.append(Question(CONCEPT + concept.name, concept, text, described.note or ""))
        self.by_column = {question.column: question for question in (self.target, *self.concepts)}
        self.by_variable = {question.variable: question for question in (self.target, *self.concepts)}
        self._by_header = {fold(question.variable.name): question for question in self.concepts}
        self._by_header |= {fold(column): question for column, question in self.by_column.items()}

    def of_header(self, header: str) -> Question | None:
        """Find the question that a table's column answers."""
        return self._by_header.get(fold(header))

    def checked(self, column: str, answer: str | None, added_classes: Iterable[str]) -> str | None:
        """Return an answer as it is saved, or refuse it. None takes an earlier answer back."""
        question = self.by_column.get(column)
        if question is None:
            raise unknown("question", column, self.by_column)
        if answer is None or answer == CANT_TELL:
            return answer
        answer = answer.strip()
        if question is not self.target:
            self._model.predict_many([], {question.variable.name: answer})
        elif question.choices and not question.understands(answer):
            return same_value(answer, list(added_classes)) or _new_class(answer)
        elif not question.understands(answer):
            raise UserError(f"{question.text} takes a number, not '{answer}'.")
        return question.spelling(answer)

    def corrections(self, answers: dict[str, str]) -> dict[str, str]:
        """Return those of a person's answers that the model can take, by the concept's name."""
        given = (question for question in self.concepts if question.column in answers)
        return {q.variable.name: answers[q.column] for q in given if q.understands(answers[q.column])}


def in_words(variable: Variable) -> str:
    """Turn a name such as `has_wing_color::white` into "Wing color: white"."""
    words = re.sub(r"^has_(?=.+::)", "", variable.name)
    words = words.replace("::", ": ").replace("_", " ")
    return words[:1].upper() + words[1:]


def _new_class(name: str) -> str:
    if fold(name) in MISSING:
        raise UserError(f"A table reads '{name}' as unknown, so it can't name a class.")
    if len(name) > MOST_LETTERS or not name.isprintable():
        raise UserError(f"A class's name is one line of at most {MOST_LETTERS} letters.")
    return name
