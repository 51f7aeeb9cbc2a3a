"""What an exported model says of one sample."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ConceptReading:
    """What a prediction says of one concept."""

    name: str
    value: bool | str | float
    confidence: float | None
    """The probability of that value; None for a continuous concept."""
    contribution: float | None
    """What it adds to the answered class's logit, against the mean class, or to a continuous prediction."""
    corrected: bool
    is_learnt: bool = True
    """False if, on validation, the model predicted it no better than a constant would."""


@dataclass(frozen=True)
class Threshold:
    """Of two classes, the model answers `positive` if that class's probability exceeds `risk`."""

    positive: str
    risk: float

    def __str__(self) -> str:
        return f"It answers “{self.positive}” above a risk of {100 * self.risk:.3g}%."


@dataclass(frozen=True)
class Prediction:
    """What `Predictor.predict` says of one sample."""

    label: str | float | None
    """The likeliest class, or a number. Of two classes it is the one that the export's operating point gives. None if
    the sample is unfamiliar."""
    probability: float | None
    """Of that class."""
    level: int
    """The head that answered."""
    concepts: tuple[ConceptReading, ...]
    check_next: tuple[str, ...]
    """The concepts to check before trusting the answer. Empty once it is sure enough, or no question is left."""
    unfamiliar: bool = False
    """Whether the sample, or a number given for it, is unlike the training data. It then gets no class."""
    guess: str | float = ""
    """The label, also for an unfamiliar sample."""
    probabilities: dict[str, float] = field(default_factory=dict)
    """Of every class, calibrated on validation. They mean little for an unfamiliar sample."""
    is_sure: bool = False
    """Whether it is sure enough to stop asking: on validation, such answers were right as often as the target asks."""
    is_cut: bool = False
    """Whether the sample is a text so long that the model has read only its start."""
    threshold: Threshold | None = None

    def by_influence(self) -> list[ConceptReading]:
        """Its concepts, those with the largest contribution either way first."""
        return sorted(self.concepts, key=lambda concept: -abs(concept.contribution or 0))


@dataclass(frozen=True)
class Explanation:
    """Why a model gives its answer, and the one correction that would most change it."""

    prediction: Prediction
    supporting: list[ConceptReading]
    """The concepts that speak for the answer, the strongest first."""
    opposing: list[ConceptReading]
    correction: dict[str, bool | str | float]
    """One concept and its value. Empty if none is left to correct."""
    then: Prediction
    """With that correction too."""


def shown(value: object) -> str:
    """A concept's value or a label, as people read it."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
