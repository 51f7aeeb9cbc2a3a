"""Writing the report: one self-contained page, and each table and figure as files."""

import base64
import io
import json
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from analysis.artefacts import FIRST_SCREEN, across_datasets, as_reported, chapters, named, verdicts
from analysis.leaderboard import views
from analysis.papers import across
from analysis.render import formats
from analysis.render.artefact import Artefact, Gallery, Table
from analysis.render.latex import to_latex
from analysis.stats.answer import answer_of
from analysis.stats.scoreboard import dataset_title, setting_of, state_of
from analysis.stats.sections import Section
from analysis.stats.variants import describe
from cbmcore.store.folder import Folder
from cbmcore.store.output import Output
from cbmcore.store.results import StoredResults

_MOST_BYTES = 150_000
_MEDIA_TYPES = {"png": "image/png", "pdf": "application/pdf", "csv": "text/csv"}
_TRACE = ["run_id", "arm", "role", "seed", "status", "objective", "seconds", "error", "command", "config"]


def write_report(results: StoredResults, out: Folder, overwrite: bool = False) -> list[str]:
    """Write the page and its files. Return what the reader should be told beside the results' own notices."""
    files: dict[str, bytes] = {}
    found = named(results)
    sections = [_section(name, section, files) for name, section in found.items()]
    joint = [_artefact(across.NAME, artefact, files) for artefact in across_datasets(found)]
    studies = [section.main.study for section in found.values()]
    board, board_notices = views.leaderboard_of(results)
    leaderboard = [_artefact(views.NAME, artefact, files) for artefact in board]
    notices = board_notices + [
        notice for section in found.values() for comparison in section.comparisons for notice in comparison.notices
    ]
    notices += [
        f"{study} has results on {studies.count(study)} different datasets or splits. They are reported apart and "
        "never averaged."
        for study in dict.fromkeys(studies)
        if studies.count(study) > 1 and not (study in results.records and results.records[study].protocol)
    ]

    environment = Environment(
        loader=PackageLoader("analysis.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"text": formats.text_of, "bold": formats.is_bold, "run_ids": formats.run_ids_of}
    environment.filters["sort_key"] = formats.sort_key
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    template = environment.get_template("report.html")
    files["index.html"] = template.render(
        sections=sections,
        joint=joint,
        problems=results.problems,
        notices=results.notices + notices,
        leaderboard=leaderboard,
        shows_samples=results.shows_samples,
    ).encode()
    Output(overwrite).write_report(out, files, {*studies, *found})
    return notices


def _section(name: str, section: Section, files: dict[str, bytes]) -> dict[str, Any]:
    comparison = section.main
    runs = pd.concat([comparison.runs for comparison in section.comparisons]).sort_values(
        ["arm", "role", "seed", "trial"]
    )
    record = comparison.results.records.get(comparison.study)
    shown = {
        title: [_artefact(name, artefact, files) for artefact in as_reported(chapter, record.papers if record else ())]
        for title, chapter in chapters(section).items()
    }
    configs = {entry.run_id: entry.config for entry in (record.entries if record else ())}
    runs["config"] = [" ".join(f"{key}={value}" for key, value in configs.get(i, {}).items()) for i in runs.run_id]
    runs_file = {"csv": formats.to_csv(runs[_TRACE]).encode()}
    files[f"{name}/runs.csv"] = runs_file["csv"]
    statuses = runs.drop_duplicates("run_id").status.value_counts()
    by_id = dict(zip(runs.run_id, runs.command, strict=True))
    config_of = dict(zip(runs.run_id, runs.config, strict=True))
    return {
        "name": name,
        "comparison": comparison,
        "dataset": dataset_title(comparison),
        "state": state_of(comparison),
        "setting": setting_of(comparison),
        "runs_file": {"links": _links(f"{name}/runs", runs_file)},
        "presets": sorted(set(runs.preset)),
        "notes": json.loads(comparison.first["data_notes"]),
        "counts": {status: int(statuses.get(status, 0)) for status in ("done", "pruned", "diverged", "failed")},
        "missing": sum(comparison.results.left.get(comparison.study, {}).values()),
        "problems": [
            (r.arm, r.run_id, r.status, r.error.partition("\n")[0]) for r in runs[runs.error.notna()].itertuples()
        ],
        "cites": sorted({source.rstrip(".") for text in set(runs.cites.dropna()) for source in json.loads(text)}),
        "question": record.question if record else "",
        "answer": answer_of(comparison),
        "first_screen": shown.pop(FIRST_SCREEN, []),
        "comparisons": verdicts.answer(section) if comparison.variants else [],
        "cautions": verdicts.cautions(comparison),
        "main_data": describe(comparison.first, section.data_keys),
        "chapters": {title: artefacts for title, artefacts in shown.items() if artefacts},
        "runs_of": {variant.label: " ".join(variant.run_ids) for variant in comparison.variants},
        "commands": [
            (
                section.label(placed.variant) if section.data_keys else placed.variant.label,
                run_id,
                by_id[run_id],
                config_of[run_id],
            )
            for placed in section.placed
            for run_id in placed.variant.run_ids
        ],
    }


def _artefact(section: str, artefact: Artefact, files: dict[str, bytes]) -> dict[str, Any]:
    shown: dict[str, Any] = {"title": artefact.title, "caption": artefact.caption, "rows": None, "by_arm": None}
    if isinstance(artefact, Gallery):
        return shown | {"by_arm": artefact.by_arm, "links": []}
    if isinstance(artefact, Table):
        cells = artefact.cells
        stem = f"{section}/tables/{artefact.key}"
        written = {
            "tex": to_latex(cells, artefact.title, artefact.caption, f"{section}/{artefact.key}").encode(),
            "md": formats.to_markdown(cells, artefact.title, artefact.caption).encode(),
            "csv": formats.to_csv(formats.numeric(cells)).encode(),
        }
        cells = cells.loc[:, [any(map(formats.text_of, column)) for _, column in cells.items()]]
        is_text = [
            all(isinstance(value, str) for value in column) and not name.startswith("Published")
            for name, column in cells.items()
        ]
        shown["file"] = f"{stem}.csv"
        shown |= {"header": list(cells.columns), "rows": cells.to_numpy(object).tolist(), "is_text": is_text}
    else:
        stem = f"{section}/figures/{artefact.key}"
        written, narrow = artefact.render()
        shown |= {"image": _picture(written["png"]), "narrow": _picture(narrow)}
    files |= {f"{stem}.{kind}": data for kind, data in written.items()}
    return shown | {"links": _links(stem, {kind: data for kind, data in written.items() if kind != "png"})}


def _picture(png: bytes) -> dict[str, Any]:
    """Return a plot's address, and its size on the page. Knowing that, a browser can go back to a reader's place."""
    width, height = Image.open(io.BytesIO(png)).size
    return {"address": _address("png", png), "width": width * 2 // 3, "height": height * 2 // 3}


def _links(stem: str, files: dict[str, bytes]) -> list[dict[str, str]]:
    """Put each small file into the page itself, so that it works when it is sent alone. A large one is only named."""
    return [
        {"kind": kind, "name": f"{stem}.{kind}", "address": _address(kind, data) if len(data) <= _MOST_BYTES else ""}
        for kind, data in files.items()
    ]


def _address(kind: str, data: bytes) -> str:
    return f"data:{_MEDIA_TYPES.get(kind, 'text/plain')};base64,{base64.b64encode(data).decode()}"
