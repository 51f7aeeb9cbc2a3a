"""The results format, defined once: `OUT/TABLE/RUN_ID.parquet`.

A run's row in `runs` is written last and commits it. Readers ignore the other files of an uncommitted run.
"""

import pyarrow as pa

FORMAT_VERSION = 4
VERSION_KEY = b"cbmsweep_format_version"
STATUS_FILE = "status.json"

_TEXT = pa.string()
_INT = pa.int64()
_REAL = pa.float64()
# For the long tables.
_NAME = pa.dictionary(pa.int32(), _TEXT)
_INDEX = pa.int32()
_SINGLE = pa.float32()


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
        training_version=_INT, validated=_TEXT, scored=_TEXT, metric_specs=_TEXT, unmet_needs=_TEXT,
        pooled_config=_TEXT, pooled_data=_TEXT, blame=_TEXT, test_set=_TEXT, best_epoch=_INT, cites=_TEXT,
        public_data=pa.bool_(), void=_TEXT, known_concepts=_REAL, labelled_rows=_INT, unbalanced=pa.bool_(),
        positive=_TEXT, parent=_TEXT, not_varied=_TEXT, split_sizes=_TEXT, samples_key=_TEXT,
    ),
    "metrics": _table(split=_TEXT, metric=_TEXT, level=_INT, value=_REAL),
    "history": _table(epoch=_INT, split=_TEXT, metric=_TEXT, level=_INT, value=_REAL),
    "interventions": _table(
        split=_TEXT, policy=_TEXT, head=_TEXT, k=_INT, accuracy=_REAL, r2=_REAL, cross_entropy=_REAL, shift=_REAL,
        cost=_REAL, balanced_accuracy=_REAL, sensitivity=_REAL, specificity=_REAL,
    ),
    "stopping": _table(
        split=_TEXT, sample=_INT, k=_INT, level=_INT, own_cost=_INT, head=_TEXT, full_level=_INT, lookup_level=_INT
    ),
    "ranking": _table(rank=_INT, concept=_TEXT, score=_REAL, relevance=_REAL, redundancy=_REAL, head_weight=_REAL),
    "resamples": _table(resample=_INT, rank=_INT, concept=_TEXT),
    "pictures": _table(split=_TEXT, picture=_TEXT, series=_TEXT, x=_REAL, y=_REAL, value=_REAL),
    "breakdowns": _table(split=_TEXT, by=_TEXT, name=_TEXT, item=_TEXT, metric=_TEXT, value=_REAL, samples=_INT),
    "details": _table(
        split=_TEXT, by=_TEXT, name=_TEXT, item=_TEXT, value=_REAL, samples=_INT, members=pa.list_(_INDEX)
    ),
    "predictions": _table(
        run_id=_NAME, split=_NAME, sample=_INDEX, path=_NAME, group=_INDEX, level=_INDEX,
        target=_NAME, predicted=_NAME, corrected=_NAME, classes=pa.list_(_TEXT), probabilities=pa.list_(_SINGLE),
        corrected_probabilities=pa.list_(_SINGLE),
        target_number=_SINGLE, predicted_number=_SINGLE, corrected_number=_SINGLE,
    ),
    "concept_predictions": _table(
        run_id=_NAME, split=_NAME, sample=_INDEX, concept=_NAME, category=_NAME, truth=_SINGLE, predicted=_SINGLE
    ),
    "mistakes": _table(
        split=_TEXT, sample=_INT, target=_TEXT, predicted=_TEXT, wrong=_TEXT, mended_by=_TEXT, text=_TEXT,
        image=pa.binary(), line=_INT,
    ),
    "sample_scores": _table(
        split=_TEXT, part=_TEXT, metric=_TEXT, level=_INT,
        scores=pa.list_(_SINGLE), samples=pa.list_(_INDEX), groups=pa.list_(_INDEX),
    ),
}  # fmt: skip

LARGE_TABLES = ("breakdowns", "details", "predictions", "concept_predictions", "mistakes", "sample_scores")
"""These are read only when they are asked for."""


RUN_FOLDERS = (*TABLES, "weights", "checkpoints", "logs")
"""Those with a file for each run. `runs` is first, so that a run is uncommitted before its other files go."""


def table_file(table: str, stem: str) -> str:
    return f"{table}/{stem}.parquet"


def weights_file(run_id: str) -> str:
    return f"weights/{run_id}.safetensors"


def checkpoint_file(run_id: str) -> str:
    return f"checkpoints/{run_id}.safetensors"


def log_file(run_id: str) -> str:
    return f"logs/{run_id}.log"
