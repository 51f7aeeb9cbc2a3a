"""The results format, defined once: `OUT/TABLE/RUN_ID.parquet`.

A run's row in `runs` is written last and commits it. Readers ignore the other files of an uncommitted run.
"""

import pyarrow as pa

FORMAT_VERSION = 1
VERSION_KEY = b"cbmsweep_format_version"
STATUS_FILE = "status.json"

_TEXT, _INT, _REAL = pa.string(), pa.int64(), pa.float64()


def _table(**columns: pa.DataType) -> pa.Schema:
    return pa.schema({"run_id": _TEXT} | columns, metadata={VERSION_KEY: str(FORMAT_VERSION)})


# `runs` also has every config key under its dotted name.
TABLES = {
    "runs": _table(
        config_id=_TEXT, study=_TEXT, preset=_TEXT, arm=_TEXT, role=_TEXT, seed=_INT, status=_TEXT, error=_TEXT,
        seconds=_REAL, train_seconds=_REAL, epochs=_INT, finished=_TEXT, command=_TEXT,
        search_id=_TEXT, searched=_TEXT, trial=_INT, rungs=_TEXT,
        objective_name=_TEXT, objective=_REAL, objective_2=_REAL,
        data_fingerprint=_TEXT, data_path=_TEXT, data_notes=_TEXT, task=_TEXT, classes=_INT, concepts=_INT,
        levels=_TEXT, geometric_levels=_TEXT, not_applicable=_TEXT, evaluated=_TEXT, tables=_TEXT, code=_TEXT,
        versions=_TEXT, hardware=_TEXT, workers=_INT,
    ),
    "metrics": _table(split=_TEXT, metric=_TEXT, level=_INT, value=_REAL),
    "history": _table(epoch=_INT, split=_TEXT, metric=_TEXT, level=_INT, value=_REAL),
    "interventions": _table(
        split=_TEXT, policy=_TEXT, head=_TEXT, k=_INT, accuracy=_REAL, r2=_REAL, cross_entropy=_REAL, shift=_REAL
    ),
    "stopping": _table(split=_TEXT, sample=_INT, k=_INT, level=_INT),
    "ranking": _table(rank=_INT, concept=_TEXT, score=_REAL, relevance=_REAL, redundancy=_REAL, head_weight=_REAL),
    "resamples": _table(resample=_INT, rank=_INT, concept=_TEXT),
    "pictures": _table(split=_TEXT, picture=_TEXT, series=_TEXT, x=_REAL, y=_REAL, value=_REAL),
}  # fmt: skip

# Rows that share these columns' values are produced, and replaced, together.
GROUPS = {
    "metrics": ["split", "metric"],
    "interventions": ["split", "policy"],
    "stopping": ["split"],
    "resamples": ["resample"],
    "pictures": ["split", "picture"],
}


class ResultsError(ValueError):
    """Results that can't be read or written. The message names the cause and the fix."""
