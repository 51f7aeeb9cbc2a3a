"""Nesting sets D and level weights λ_d, from their labels."""

import re

from cbmcore.config.errors import UserError


def parse_nesting(label: str, concepts: int) -> tuple[int, ...]:
    """Return the levels of a label such as `8-16-32-112`, `8-16-K`, `geometric:FIRST:RATIO` or `auto`."""
    if label == "auto":
        first = next(first for first, above in ((8, 40), (4, 12), (2, 4), (1, 0)) if concepts > above)
        label = f"geometric:{first}:2"
    rule = re.fullmatch(r"geometric:([1-9]\d*):(\d+\.?\d*)", label)
    if rule:
        size = float(rule[1])
        ratio = float(rule[2])
        found = {concepts}
        if ratio < 1.01:
            raise UserError(f"model.nesting={label}: the ratio must be above 1.")
        while size < concepts:
            found.add(round(size))
            size *= ratio
        return tuple(sorted(found))
    if not re.fullmatch(r"([1-9]\d*-)*([1-9]\d*|K)", label):
        raise UserError(f"model.nesting={label} is not a label such as 8-16-32-K, geometric:8:2 or auto.")
    levels = tuple(concepts if part == "K" else int(part) for part in label.split("-"))
    if list(levels) != sorted(set(levels)) or levels[-1] != concepts:
        fitting = "-".join(map(str, sorted({level for level in levels if level < concepts} | {concepts})))
        raise UserError(f"model.nesting={label} must rise to the number of concepts, {concepts}. Try {fitting}.")
    return levels


def parse_level_weights(label: str, levels: tuple[int, ...]) -> list[float]:
    """Return each level's loss weight, from `uniform`, `power:P` or a list such as `2-1-1`."""
    if label == "uniform":
        return [1.0] * len(levels)
    power = re.fullmatch(r"power:(-?\d+\.?\d*)", label)
    if power:
        raw = [level ** float(power[1]) for level in levels]
        return [weight * len(raw) / sum(raw) for weight in raw]
    if not re.fullmatch(r"(\d+\.?\d*-)*\d+\.?\d*", label) or label.count("-") != len(levels) - 1:
        example = "-".join("1" * len(levels))
        raise UserError(
            f"model.level_weights={label} must be uniform, power:P or {len(levels)} weights such as {example}."
        )
    return [float(part) for part in label.split("-")]
