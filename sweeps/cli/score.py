"""The `score` command."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from analysis.render.artefact import Plot
from analysis.render.formats import to_csv
from analysis.render.risk_plots import RiskCurves, draw_risks
from cbmcore.config.errors import UserError, some
from cbmcore.data.images.inputs import ImageFiles
from cbmcore.data.texts.inputs import Texts
from cbmcore.exporting.exporter import files_of_export
from cbmcore.exporting.figures import AS_FACTS, SCORE_TITLES, Figure, stored_figures, with_interval
from cbmcore.exporting.outside_scores import EffectOfAnswers, OutsideScores, score_export, unfamiliar_by_class
from cbmcore.exporting.predictor import Predictor
from cbmcore.runtime.arrays import Array
from cbmcore.store.output import Output
from cbmcore.store.specs import comparator_metric
from cbmcore.store.uncertainty import SampleScores, over_seeds_and_samples
from sweeps.engine.display import say, show_table

_FILES = ("scores.csv", "predictions.csv", "subgroups.csv", "risks.png")


def score_model(folder: Path, data: Path, keys: dict[str, Any], out: Path | None, overwrite: bool) -> None:
    unknown_names = [key for key in keys if not key.startswith("data.")]
    if unknown_names:
        raise UserError(f"--set {unknown_names[0]} has no effect here. This command takes data.* keys.")
    output = Output(overwrite, [data, *files_of_export(folder)])
    for name in _FILES if out else ():
        output.check(Path(out or "") / name)
    model = Predictor(folder)
    found = score_export(model, data, keys)
    figures = found.scored.figures(len(model.concept_names))
    if model.description["answers"]:
        figures = {name: figure for name, figure in figures.items() if name not in AS_FACTS}

    for warning in model.description["warnings"]:
        say(f"Warning: {warning}")
    for note in found.notes:
        say(f"Note: {note}")
    _show_scores(model, found, figures)
    _show_subgroups(found)
    for sentence in _sentences(model, found):
        say(sentence)
    if out:
        files = _files(model, found, figures)
        output.write_folder(out, files, stale=_FILES)
        say(f"Wrote {', '.join(files)} to {out}.")
    elif found.curves:
        say("--out FOLDER saves these, each row's prediction, a calibration plot and a decision curve.")


def _show_scores(model: Predictor, found: OutsideScores, figures: dict[str, Figure]) -> None:
    own = stored_figures(model.description)
    own_samples = model.description["test_scores"].get("samples", 0)
    rows = [
        (title, *(of[name].text(name) if name in of else "n/a" for of in (figures, own)))
        for name, title in SCORE_TITLES.items()
        if name in figures or name in own
    ]
    show_table(["score", f"these {len(found.seen):,} rows", f"its {own_samples:,.0f} test rows"], rows)
    say("Brackets hold 95% intervals.")


def _show_subgroups(found: OutsideScores) -> None:
    rows = [
        (column, value, SCORE_TITLES.get(metric, "RMSE"), f"{samples:,}", figure.text(metric) if figure else "n/a")
        for column, value, metric, samples, figure in found.scored.subgroup_figures(len(found.seen.order))
    ]
    if rows:
        show_table(["column", "value", "score", "rows", "result"], rows)


def _sentences(model: Predictor, found: OutsideScores) -> list[str]:
    seen = found.seen
    top = len(found.seen.order)
    sentences = []
    rule = seen.rule()
    if rule:
        misses, alarms = (found.scored.values[name, top] for name in ("misses", "false_alarms"))
        sentences.append(
            f"At its threshold, a risk of {100 * rule.threshold_risk:.3g}%, it misses {misses:.0f} "
            f"“{seen.dataset.target.values[rule.positive]}”, with {alarms:.0f} false alarms."
        )
    by_class = unfamiliar_by_class(found)
    if by_class:
        counts = some((f"{count:,} of {rows:,} “{name}”" for name, (count, rows) in by_class.items()), 20)
        sentences.append(
            f"It gives no class to {found.is_unfamiliar.sum():,} unfamiliar rows, which count as wrong: {counts}."
        )
    elif seen.model.is_classifier:
        sentences.append("No row is unfamiliar to it.")
    if ("auroc", top) in found.scored.values:
        sentences += [_comparison(found, name) for name, _ in seen.dataset.comparators]
    if found.answers:
        assert found.scored.groups is not None
        sentences.append(answers_verdict(found.answers, found.scored.groups))
    known = seen.dataset.known_on_test
    if 0 < known < 0.995:
        sentences.append(f"Only known concepts are corrected: {known:.0%} of them.")
    return sentences


def _comparison(found: OutsideScores, column: str) -> str:
    scored = found.scored
    top = len(found.seen.order)
    assert scored.groups is not None
    theirs = scored.scores[comparator_metric(column, "auroc"), top]
    ours = scored.scores["auroc", top]
    lead = with_interval((ours - theirs).mean(), SampleScores(ours - theirs, scored.groups), is_rate=False)
    return f"'{column}' has an AUROC of {theirs.mean():.1%}. The model's, less that, is {lead.text('auroc')}."


def answers_verdict(effect: EffectOfAnswers, groups: Array) -> str:
    """Say whether the table's concept columns helped, when they are given to the model as a person's answers."""
    change = over_seeds_and_samples([SampleScores(effect.after - effect.before, groups)])
    change = replace(change, least_variance=1 / change.groups**2)
    low = change.mean - change.half_width
    high = change.mean + change.half_width
    verdict = "helped" if low > 0 else "did harm" if high < 0 else "made no significant difference"
    before = np.nanmean(effect.before)
    after = np.nanmean(effect.after)
    return (
        f"The table's answers {verdict}: on the {np.isfinite(effect.after).sum():,} rows that have any, accuracy goes "
        f"from {before:.1%} to {after:.1%}, a change of {100 * change.mean:+.1f} points ({100 * low:+.1f} to "
        f"{100 * high:+.1f})."
    )


def _files(model: Predictor, found: OutsideScores, figures: dict[str, Figure]) -> dict[str, bytes]:
    tables = {
        "scores.csv": pd.DataFrame([{"score": name} | figure._asdict() for name, figure in figures.items()]),
        "predictions.csv": _predictions(model, found),
    }
    subgroups = found.scored.subgroup_figures(len(found.seen.order))
    if subgroups:
        rows = [(*subgroup[:4], *(subgroup.figure or [None] * 3)) for subgroup in subgroups]
        tables["subgroups.csv"] = pd.DataFrame(rows, columns=["column", "subgroup", "score", "rows", *Figure._fields])
    files = {name: to_csv(table).encode() for name, table in tables.items()}
    rule = found.curves and found.seen.rule()
    if rule:
        curves = RiskCurves(found.curves, rule.threshold_risk, {"label": "the model"})
        files["risks.png"] = Plot("risks", "", "", partial(draw_risks, [curves])).png()
    return files


def _predictions(model: Predictor, found: OutsideScores) -> pd.DataFrame:
    seen = found.seen
    dataset = found.seen.dataset
    deployed = model.deployed
    columns: dict[str, Any] = {} if dataset.row_numbers is None else {"row": dataset.row_numbers[seen.rows]}
    inputs = dataset.inputs.take(seen.rows)
    if isinstance(inputs, ImageFiles | Texts):
        columns |= {"image": inputs.names} if isinstance(inputs, ImageFiles) else {"text": inputs.values}
    if not seen.model.is_classifier:
        numbers = deployed.numbers(seen.output())[:, 0].cpu().numpy()
        return pd.DataFrame(columns | {"target": dataset.labels[seen.rows], "predicted": numbers})
    names = np.array(dataset.target.values, object)
    decision = deployed.decision(seen.output())
    columns["target"] = names[dataset.labels[seen.rows]]
    columns["predicted"] = np.where(found.is_unfamiliar, "unfamiliar", names[decision.labels.cpu().numpy()])
    chances = decision.probabilities.T.cpu().numpy()
    return pd.DataFrame(columns | {f"probability:{name}": of for name, of in zip(names, chances, strict=True)})
