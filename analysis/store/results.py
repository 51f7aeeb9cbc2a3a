"""Loading result folders into DataFrames."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path

import pandas as pd
import pyarrow as pa

from analysis.store.folder import Folder
from analysis.store.schema import TABLES, ResultsError

_FIGURES = (
    "value",
    "accuracy",
    "r2",
    "cross_entropy",
    "shift",
    "score",
    "relevance",
    "redundancy",
    "head_weight",
)
_RUNS_AT_ONCE = 50


@dataclass(frozen=True)
class Results:
    """The committed runs' tables. Text columns other than those of `runs` are categorical."""

    runs: pd.DataFrame
    metrics: pd.DataFrame
    history: pd.DataFrame
    interventions: pd.DataFrame
    stopping: pd.DataFrame
    ranking: pd.DataFrame
    resamples: pd.DataFrame
    pictures: pd.DataFrame
    problems: list[str] = field(default_factory=list)
    """What could not be read."""
    left: dict[str, dict[str, int]] = field(default_factory=dict)
    """Per study and arm, the runs that were planned and have not ended."""
    code: dict[tuple[str, str], list[str]] = field(default_factory=dict)
    """Per study and arm, the keys of the user's own code when it was last swept."""


def load(*locations: str | Path, tables: Iterable[str] | None = None, run_ids: Iterable[str] | None = None) -> Results:
    """Read results folders, or folders that hold them. A run with a damaged file is left out and listed in
    `problems`."""
    wanted = [name for name in (TABLES if tables is None else tables) if name != "runs"]
    only = None if run_ids is None else set(run_ids)
    parts: dict[str, list[pa.Table]] = defaultdict(list)
    problems: list[str] = []
    left = {}
    code: dict[tuple[str, str], list[str]] = {}
    for folder in _folders(locations or ("results",), problems):
        if (status := folder.status()) and "left" in status:
            left[status["study"]] = status["left"]
            code |= {(status["study"], arm): keys for arm, keys in status.get("code", {}).items()}
        ids = [run_id for run_id in folder.run_ids() if only is None or run_id in only]
        with ThreadPoolExecutor(2 if folder.is_local else 16) as pool:
            read = pool.map(partial(_read_run, folder, wanted), ids)
            while runs := list(islice(read, _RUNS_AT_ONCE)):
                problems += [run for run in runs if isinstance(run, str)]
                for name in TABLES:
                    if pieces := [run[name] for run in runs if isinstance(run, dict) and name in run]:
                        parts[name].append(_compact(name, pieces))
    if not parts["runs"]:
        raise ResultsError(" ".join(problems[:3]) or "There are no finished runs yet.")
    frames = {
        name: _merge(parts[name] or [_compact(name, [schema.empty_table()])]).to_pandas()
        for name, schema in TABLES.items()
    }
    if frames["runs"].run_id.duplicated().any():  # The same run in two folders counts once.
        runs = frames.pop("runs").sort_values("status", key=lambda status: status != "done", kind="stable")
        frames = {name: f.drop_duplicates([c for c in f.columns if c not in _FIGURES]) for name, f in frames.items()}
        frames["runs"] = runs.drop_duplicates(["study", "run_id"]).reset_index(drop=True)
    return Results(**frames, problems=problems, left=left, code=code)


def _folders(locations: Iterable[str | Path], problems: list[str]) -> Iterator[Folder]:
    for location in locations:
        top = Folder(location)
        is_folder = not top.is_local or Path(top.root).is_dir()
        inner = [top.below(name) for name in top.names("", folders=True)] if is_folder and not top.run_ids() else []
        found = [folder for folder in (top, *inner) if is_folder and folder.run_ids()]
        if not found:
            problems.append(f"{top} holds no finished runs. Give the folder that a sweep's --out named.")
        yield from found


def _read_run(folder: Folder, wanted: list[str], run_id: str) -> dict[str, pa.Table] | str:
    try:
        row = folder.read_table("runs", run_id)
        present = json.loads(row["tables"][0].as_py())
        return {"runs": row} | {name: folder.read_table(name, run_id) for name in wanted if name in present}
    except ResultsError as error:
        return f"{error} That run is left out."


def _merge(pieces: list[pa.Table]) -> pa.Table:
    return pa.concat_tables(pieces, promote_options="permissive")


def _compact(name: str, pieces: list[pa.Table]) -> pa.Table:
    table = _merge(pieces).combine_chunks()
    if name == "runs":
        return table
    return pa.table(
        {
            f.name: c.dictionary_encode() if f.type == pa.string() else c
            for f, c in zip(table.schema, table.columns, strict=True)
        }
    )
