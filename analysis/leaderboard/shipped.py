"""The benchmark's results that come with the package: one Parquet file, with a row for each entrant."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from analysis.leaderboard.entrants import Entrant, Entries, Score, Setting

SHIPPED = Path(__file__).parent / "shipped.parquet"
FORMAT_VERSION = 3
_SCORE = pa.struct({
    "axis": pa.string(), "seeds": pa.list_(pa.int64()),
    "by_seed": pa.list_(pa.float64()), "by_sample": pa.list_(pa.float32()),
})  # fmt: skip
_SCHEMA = pa.schema({"facts": pa.string(), "subjects": pa.list_(pa.int32()), "scores": pa.list_(_SCORE)})


def to_parquet(entries: Entries) -> bytes:
    about = {"format_version": FORMAT_VERSION, "command": entries.command, "versions": entries.versions}
    schema = _SCHEMA.with_metadata({"cbmsweep_leaderboard": json.dumps(about)})
    buffer = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(list(map(_row, entries.entrants)), schema), buffer, compression="zstd")
    return buffer.getvalue().to_pybytes()


def _row(entrant: Entrant) -> dict[str, Any]:
    scores = [
        {"axis": axis, "seeds": list(by_seed), "by_seed": list(by_seed.values()), "by_sample": by_sample}
        for axis, (by_seed, by_sample) in entrant.scores.items()
    ]
    facts = asdict(replace(entrant, scores={}, subjects=None))
    return {"facts": json.dumps(facts), "subjects": entrant.subjects, "scores": scores}


def read_shipped(file: Path) -> Entries:
    table = pq.read_table(file)
    about = json.loads(table.schema.metadata[b"cbmsweep_leaderboard"])
    return Entries(list(map(_entrant, table.to_pylist())), about["command"], about["versions"])


def _entrant(row: dict[str, Any]) -> Entrant:
    facts = json.loads(row["facts"])
    scores = {}
    for score in row["scores"]:
        by_sample = None if score["by_sample"] is None else np.array(score["by_sample"], np.float32)
        scores[score["axis"]] = Score(dict(zip(score["seeds"], score["by_seed"], strict=True)), by_sample)
    return replace(
        Entrant(**facts),
        setting=facts["setting"] and Setting(**facts["setting"]),
        scores=scores,
        subjects=None if row["subjects"] is None else np.array(row["subjects"], np.int32),
    )


def updated(shipped: Entries, new: Entries) -> Entries:
    """Return the new entries, with those shipped tasks of their protocol that they haven't run."""
    protocols = {entrant.setting.protocol for entrant in new.entrants if entrant.setting}
    kept_tasks = {e.task for e in shipped.entrants if e.setting and e.setting.protocol in protocols}
    kept_tasks -= {entrant.task for entrant in new.entrants if entrant.setting}
    kept = [entrant for entrant in shipped.entrants if entrant.task in kept_tasks]
    return replace(new, entrants=[*kept, *(entrant for entrant in new.entrants if entrant.task not in kept_tasks)])
