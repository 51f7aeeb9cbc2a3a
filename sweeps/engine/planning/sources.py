"""Whose work a run uses, for the report to list."""

from collections.abc import Iterable

from cbmcore.config.about import MATRYOSHKA, MINIMAL, About
from cbmcore.evaluation.about import OF_PARTS, OF_POLICIES, OF_REALIGNMENT
from cbmcore.evaluation.catalogue import find_part
from cbmcore.training.config import RunConfig


def sources_of(config: RunConfig, parts: Iterable[str]) -> list[str]:
    entries: list[object] = [config.model_type.about]
    for part in map(find_part, parts):
        policy = part.metrics[0].policy if part.metrics else None
        if policy:
            entries += [None if part.own_functions else OF_POLICIES[policy.name], policy.realign and OF_REALIGNMENT]
        elif not part.own_functions:
            entries.append(OF_PARTS.get(part.name))
    papers = [entry.source for entry in entries if isinstance(entry, About)]
    papers += [MATRYOSHKA, MINIMAL] if config.model.name == "minimal_matryoshka" else []
    return list(dict.fromkeys(filter(None, [config.data.origin(), *papers])))
