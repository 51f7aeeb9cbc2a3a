"""The page of config keys, from the config classes."""

from collections import defaultdict
from collections.abc import Mapping

from pydantic.fields import FieldInfo

from cbmcore.built_in import MODELS, SOURCES
from cbmcore.config.registry import is_builtin
from cbmcore.config.section import Section
from cbmcore.config.train import TrainConfig
from cbmcore.evaluation.evaluator import EvalConfig
from cbmcore.models.encoders.backbones import BackboneConfig
from sweeps.engine.planning.options import as_text

_OPENING = """# Config keys

A run is described by keys such as `train.lr`. Set one in a study, with `--set KEY=VALUE`, or with `--grid KEY=A,B`.
`null` unsets a key. Where a default is followed by names, only those datasets or models have the key.
"""


def page() -> str:
    sources = {name: source for name, source in SOURCES.entries.items() if is_builtin(source)}
    models = {name: model.Config for name, model in MODELS.entries.items() if is_builtin(model)}
    groups: list[Mapping[str, type[Section]]] = [sources, {"": BackboneConfig}, models, {"": TrainConfig}]
    groups.append({"": EvalConfig})
    return "\n".join([_OPENING, *map(_table, groups)])


def _default(info: FieldInfo) -> str:
    if isinstance(info.default, float):
        return f"`{info.default:.3g}`"
    text = ",".join(info.default) if isinstance(info.default, tuple) else as_text(info.default)
    return f"`{text}`" if text else "empty"


def _table(sections: Mapping[str, type[Section]]) -> str:
    owners: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    meanings: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for owner, section in sorted(sections.items()):
        for name, info in section.model_fields.items():
            owners[name][_default(info)].append(owner)
            if info.description:
                meanings[name][" ".join(info.description.split())].append(owner)
    lines = [f"## {section.prefix}", "", "| Key | Default | Meaning |", "|---|---|---|"]
    for name, by_default in owners.items():
        everywhere = sum(map(len, by_default.values())) == len(sections)
        usual = max(by_default, key=lambda default: len(by_default[default])) if everywhere else None
        defaults = [
            default if default == usual else f"{default} ({', '.join(names)})" for default, names in by_default.items()
        ]
        lines.append(f"| `{section.prefix}.{name}` | {'; '.join(defaults)} | {_meaning(meanings[name])} |")
    return "\n".join([*lines, ""])


def _meaning(owners_by_text: Mapping[str, list[str]]) -> str:
    """Give a key's meaning. If that differs between models or datasets, say whose each one is."""
    if len(owners_by_text) == 1:
        return next(iter(owners_by_text))
    return " ".join(f"For {', '.join(owners)}: {text}" for text, owners in owners_by_text.items())
