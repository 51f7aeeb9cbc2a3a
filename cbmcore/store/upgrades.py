"""Bringing what earlier format versions stored to the latest one. No other module knows of those versions.

Version 1 said nothing of a run's metrics, and kept no record of the study. Version 2 wrote a part's key as a sentence.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

from cbmcore.store.privacy import private
from cbmcore.store.record import ArmRecord, Entry, Labels, StudyRecord
from cbmcore.store.rows import Row
from cbmcore.store.runs import PartKey, StoredRun, decode_keys, decode_levels, encode_keys
from cbmcore.store.selection import Objective, front
from cbmcore.store.specs import MetricSpec, Policy, Specs, decode_specs, encode_specs

_BUILT_IN_PARTS = (
    "levels", "calibration", "urr", "cka", "disentanglement", "ois",
    "stopping_rule", "ordering", "decision_map", "latent_density",
)  # fmt: skip
_RATES_OVER_CLASSES = r"balanced_accuracy|(?<!concept_)(macro_f1|auroc)"
_RATES = r"accuracy|_f1|auroc|precision|sensitivity|specificity|predictive_value|correction_auc|true_concept_score"
_BOTH_PAPERS = ["Matryoshka", "Minimal"]  # Before version 3, every study had their tables.


@cache
def built_in_specs() -> Specs:
    return decode_specs(_with_rates((files("cbmcore.store") / "version_1_metrics.json").read_text()))


@lru_cache(maxsize=256)
def _with_rates(stored_specs: str) -> str:
    """Add to each spec whether its metric is a rate. Before version 4, only the metric's name said so."""
    specs = dict(decode_specs(stored_specs))
    for name, spec in specs.items():
        if spec.built_in and re.search(_RATES_OVER_CLASSES, name):
            specs[name] = replace(spec, rate="over_classes")
        elif spec.built_in and re.search(_RATES, name):
            specs[name] = replace(spec, rate="over_samples")
    return encode_specs(specs)


def is_of_version_1(row: Row) -> bool:
    """Whether a row was trained by version 1. Version 2 could rewrite such a row under its own number."""
    return row.get("training_version") is None


def upgraded_row(row: Row, version: int, metric_names: Iterable[str]) -> Row:
    """Bring a run's row to the latest format.

    `metric_names` are those in the run's `metrics` table. They are read only for a row of version 1.
    """
    if is_of_version_1(row):
        described = {} if row.get("metric_specs") else _described_metrics(row, metric_names)
        row = row | described | {"training_version": 1}
    if version < 3:
        row = row | {"evaluated": _typed_keys(row["evaluated"] or "{}"), "data_notes": _marked_notes(row["data_notes"])}
        if not _is_on_drawn_data(row):
            row = row | {"training_version": 0}
    if version < 4:
        row = row | {"metric_specs": _with_rates(row["metric_specs"])}
    return row


def _is_on_drawn_data(row: Row) -> bool:
    """Whether a run escaped version 3's fixes to feature scales, sparse concepts and pretrained encoders."""
    is_drawn = row["data.name"] in ("toy_birds", "toy_shapes") and row["backbone.name"] == "small_cnn"
    return is_drawn and row.get("data.concept_fraction") in (None, 1)


def upgraded_record(study: dict[str, Any], rows: list[Row], version: int) -> tuple[dict[str, Any], list[Row]]:
    """Bring a record's metadata and rows to the latest format."""
    if version < 4:
        rows = [row | {"not_varied": None} for row in rows]
    if version >= 3:
        return study, rows
    presets = {row["arm"]: row["preset"] for row in rows}
    for name, arm in study["arms"].items():
        arm.setdefault("ranges", {})
        if name in presets:
            arm["flags"]["preset"] = presets[name]
    study = (
        {"places": {}, "papers": _BOTH_PAPERS}
        | study
        | {"added_parts": json.loads(_typed_keys(json.dumps(study["added_parts"])))}
    )
    return study, [row | {"parts": _typed_keys(row["parts"]), "fresh_columns": "{}"} for row in rows]


def _typed_keys(text: str) -> str:
    """Convert part keys from version 2's sentences, such as `version 2, 3 repeats`."""

    def typed(sentence: str) -> PartKey:
        pattern = r"(?:version (\d+)(?:, )?)?(.*?)(?:(?:, )?\b(\d+) repeats)?(?:(?:, )?costs (\w+))?"
        version, code, repeats, costs = re.findall(f"^{pattern}$", sentence)[0]
        return PartKey(int(version or 1), code, int(repeats or 0), costs)

    return encode_keys({name: typed(sentence) for name, sentence in json.loads(text).items()})


def _marked_notes(text: str) -> str:
    """Mark where a note names the user's files or rows, as version 3 does."""
    names = r"(?<=no image and were left out: ).*(?=\.$)|(?<=no match in ).*(?=, and were dropped)"
    names += r"|(?<=sheets of ).*(?= was read)|(?<=first column of ).*(?= only numbers)|(?<=lines of ).*(?=\.$)"
    names += r"|(?<=The joined one is ).*(?=\.$)|(?<=in the table, and were left out: ).*(?=\.$)"
    return json.dumps([re.sub(names, lambda found: private(found[0]), note) for note in json.loads(text)])


def _described_metrics(row: Row, metrics: Iterable[str]) -> Row:
    parts = list(json.loads(row["evaluated"] or "{}"))
    own_parts = [part for part in parts if part not in _BUILT_IN_PARTS and not part.startswith("policy:")]
    objectives = [label.removeprefix("min:").removeprefix("max:") for label in row["objective_name"].split(",")]
    specs = {name: _spec(name, own_parts) for name in {*metrics, *objectives}}
    validated = {"levels", *(specs[name].part for name in objectives)}
    unmet = ["concepts"] if row["not_applicable"] else []
    if row["model.name"] in ("label_free", "sparse"):
        unmet.append("concept_codes")
    return {
        "metric_specs": encode_specs(specs),
        "validated": json.dumps([part for part in parts if part in validated]),
        "scored": "[]",
        "unmet_needs": json.dumps(unmet),
    }


def _spec(name: str, own_parts: list[str]) -> MetricSpec:
    if name in built_in_specs() and name not in own_parts:
        return built_in_specs()[name]
    area, _, label = name.partition("@")
    if area == "correction_auc":
        order, *options = label.split(":")
        error = next((float(option.removeprefix("error=")) for option in options if option != "group"), 0.0)
        policy = Policy(label, order, "group" in options, error, is_oracle=order == "oracle")
        return MetricSpec(name, f"policy:{label}", "fraction", needs=("concepts",), policy=policy)
    # A user's metrics all had the key of one file, so they go out of date together, whichever gave this value.
    part = name if name in own_parts or not own_parts else own_parts[0]
    return MetricSpec(name, part, built_in=False)


def version_1_status(status: dict[str, Any]) -> dict[str, Any]:
    """What the last version 1 sweep had left to do, and the keys of the user's code. Empty if there was none."""
    status = status.get("version_1", status)
    return status if "left" in status else {}


def record_of_rows(rows: list[Row], status: dict[str, Any]) -> StudyRecord:
    """The record of a study that has none, from its runs' rows and its `version_1_status`."""
    latest = max(rows, key=lambda row: row["finished"])
    status = status if status.get("study") == latest["study"] else {}
    code = status.get("code", {})
    waiting = status.get("left", {})
    rows = [row for row in rows if not row["code"] or row["code"] in code.get(row["arm"], [row["code"]])]

    searches: dict[str | None, list[Row]] = defaultdict(list)
    for row in rows:
        searches[row["search_id"]].append(row)
    entries = [_entry(row, [row]) for row in searches.pop(None, [])]
    for searched in searches.values():
        beaten = _beaten_configs(searched)
        entries += [
            _entry(row, searched) for row in searched if row["role"] == "search" or row["config_id"] not in beaten
        ]

    arms = {arm: ArmRecord({}, [], unproposed=waiting.get(arm, 0)) for arm in (*(row["arm"] for row in rows), *waiting)}
    objectives = latest["objective_name"].split(",")
    redo = "run the study again with --redo-outdated"
    return StudyRecord(latest["study"], "", objectives, redo, arms, [], {}, entries, papers=_BOTH_PAPERS)


def _beaten_configs(search: list[Row]) -> set[str]:
    """Of the configs that a search confirmed at one time or another, those that are no longer its best."""
    done = [row for row in search if row["status"] == "done"]
    confirmed = {row["config_id"] for row in done if row["role"] == "replicate"}
    trials = [row for row in done if row["role"] == "search" and row["config_id"] in confirmed]
    if not trials:
        return set()
    trials.sort(key=lambda row: row["trial"])
    specs = decode_specs(trials[0]["metric_specs"])
    objectives = [Objective.parse(label, specs.__getitem__) for label in trials[0]["objective_name"].split(",")]
    best = front([(row["objective"], row["objective_2"]) for row in trials], objectives)
    return confirmed - {trials[place]["config_id"] for place in best}


def _entry(row: Row, search: list[Row]) -> Entry:
    always = dict.fromkeys(("levels", "imbalance", "predictions"), PartKey()) if row["role"] == "replicate" else {}
    shared_levels = set.intersection(*(set(decode_levels(other["levels"])) for other in search))
    entry = Entry(
        run_id=row["run_id"],
        labels=Labels(**{name: row.get(name) for name in Labels.__dataclass_fields__}),  # type: ignore[arg-type]
        config_id=row["config_id"],
        config={},
        point={},
        data_fingerprint=row["data_fingerprint"],
        code=row["code"],
        training_version=max(row["training_version"], 1),
        parts=always | decode_keys(row["evaluated"]),
        score_levels=sorted(shared_levels),
    )
    return entry.with_progress(StoredRun.of(row))
