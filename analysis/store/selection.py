"""The rule that picks a search's winners. The sweep and the report share it, so they can't disagree."""

from collections.abc import Sequence

_LOWER_IS_BETTER = ("ois", "urr_", "rmse", "corrected_rmse", "concept_rmse", "concept_ece", "concept_brier")
_IN_PERCENT = ("score", "accuracy", "macro_f1", "r2", "correction_auc", "concept_accuracy", "urr_")


def parse_objective(label: str) -> tuple[str, int]:
    """The metric, and +1 if higher is better or −1 if lower is. `min:NAME` and `max:NAME` say so outright."""
    if label.startswith(("min:", "max:")):
        return label[4:], 1 if label.startswith("max:") else -1
    return label, -1 if label.startswith(_LOWER_IS_BETTER) else 1


def in_percent(label: str) -> bool:
    """Whether tables show this objective times 100."""
    return parse_objective(label)[0].removeprefix("corrected_").startswith(_IN_PERCENT)


def front(values: Sequence[Sequence[float]], objectives: Sequence[str]) -> list[int]:
    """Positions of the entries that no other beats on every objective, best on the first objective first.

    With one objective that is the best entry. Of equal entries, the earliest wins.
    """
    signs = [parse_objective(label)[1] for label in objectives]
    gains = [[sign * value for sign, value in zip(signs, entry, strict=False)] for entry in values]
    kept: list[int] = []
    for i in sorted(range(len(gains)), key=gains.__getitem__, reverse=True):
        if not kept or (len(signs) > 1 and gains[i][1] > gains[kept[-1]][1]):
            kept.append(i)
    return kept
