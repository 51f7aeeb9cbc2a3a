"""Writing the report: one self-contained page, and each table and figure as files."""

import base64
import io
import json
from typing import Any

import matplotlib as mpl
from jinja2 import Environment, PackageLoader, StrictUndefined

from analysis.artefacts import across, chapters, named
from analysis.artefacts.kinds import Artefact, Table
from analysis.render import formats
from analysis.render.latex import to_latex
from analysis.render.plotting import STYLE
from analysis.stats.comparison import Comparison, from_earlier_code
from analysis.store.folder import Folder
from analysis.store.results import Results

_MANIFEST = ".files.json"
_TRACE = ["run_id", "arm", "role", "seed", "status", "objective", "seconds", "error", "command"]


def write_report(results: Results, out: Folder) -> list[str]:
    """Returns what the reader should be told."""
    files: dict[str, bytes] = {}
    found = named(results)
    sections = [_section(name, comparison, files) for name, comparison in found.items()]
    joint = [_artefact(across.NAME, artefact, files) for artefact in across.artefacts(found)]
    studies = [comparison.study for comparison in found.values()]
    notices = results.problems + results.notices + [notice for c in found.values() for notice in c.notices]
    notices += [
        f"{study} has results on {studies.count(study)} different datasets or splits. They are reported apart and "
        "never averaged."
        for study in dict.fromkeys(studies)
        if studies.count(study) > 1
    ]
    if stale := from_earlier_code(results).sum():
        notices.append(f"{stale} run(s) from an earlier version of your own code are left out.")
    environment = Environment(
        loader=PackageLoader("analysis"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"text": formats.text_of, "bold": formats.is_bold, "run_ids": formats.run_ids_of}
    page = environment.get_template("report.html").render(sections=sections, joint=joint, notices=notices)
    files["index.html"] = page.encode()

    # A table from an earlier report must not outlive the results behind it.
    for name in json.loads(out.read(_MANIFEST)) if out.exists(_MANIFEST) else []:
        if name not in files and ".." not in name:
            out.delete(name)
    for name, data in (files | {_MANIFEST: json.dumps(list(files)).encode()}).items():
        out.write(name, data)
    return notices


def _section(name: str, c: Comparison, files: dict[str, bytes]) -> dict[str, Any]:
    runs = c.runs.sort_values(["arm", "role", "seed", "trial"])
    files[f"{name}/runs.csv"] = formats.to_csv(runs[_TRACE]).encode()
    statuses = runs.drop_duplicates("run_id").status.value_counts()
    by_id = dict(zip(runs.run_id, runs.command, strict=True))
    return {
        "name": name,
        "comparison": c,
        "presets": sorted(set(runs.preset)),
        "notes": json.loads(c.first["data_notes"]),
        "counts": {status: int(statuses.get(status, 0)) for status in ("done", "pruned", "diverged", "failed")},
        "missing": sum(c.results.left.get(c.study, {}).values()),
        "problems": [
            (r.arm, r.run_id, r.status, r.error.partition("\n")[0]) for r in runs[runs.error.notna()].itertuples()
        ],
        "chapters": {
            title: [_artefact(name, artefact, files) for artefact in chapter] for title, chapter in chapters(c).items()
        },
        "runs_of": {variant.label: " ".join(variant.run_ids) for variant in c.variants},
        "commands": [(variant.label, run_id, by_id[run_id]) for variant in c.variants for run_id in variant.run_ids],
    }


def _artefact(section: str, artefact: Artefact, files: dict[str, bytes]) -> dict[str, Any]:
    shown: dict[str, Any] = {"title": artefact.title, "caption": artefact.caption, "rows": None}
    if isinstance(artefact, Table):
        cells, stem = artefact.cells, f"{section}/tables/{artefact.key}"
        written = {
            "tex": to_latex(cells, artefact.title, artefact.caption, f"{section}/{artefact.key}").encode(),
            "md": formats.to_markdown(cells, artefact.title, artefact.caption).encode(),
            "csv": formats.to_csv(formats.numeric(cells)).encode(),
        }
        is_text = [
            all(isinstance(value, str) for value in column) and not name.startswith("Published")
            for name, column in cells.items()
        ]
        shown |= {"header": list(cells.columns), "rows": cells.to_numpy(object).tolist(), "is_text": is_text}
    else:
        figure, stem, written = artefact.figure(), f"{section}/figures/{artefact.key}", {}
        with mpl.rc_context(STYLE):
            for kind in ("png", "pdf"):
                figure.savefig(
                    buffer := io.BytesIO(),
                    format=kind,
                    dpi=150,
                    metadata={"CreationDate": None} if kind == "pdf" else None,
                )
                figure.set_layout_engine("none")  # Laid out once.
                written[kind] = buffer.getvalue()
        shown |= {
            "image": base64.b64encode(written["png"]).decode(),
            "width": round(100 * figure.get_figwidth()),
        }
    files |= {f"{stem}.{kind}": data for kind, data in written.items()}
    return shown | {"links": {kind: f"{stem}.{kind}" for kind in written}}
