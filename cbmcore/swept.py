"""Opening the runs that a sweep stored."""

import json
import platform
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from os import PathLike
from pathlib import Path
from types import NoneType
from typing import TYPE_CHECKING, Any, get_args

from cbmcore.built_in import MODELS, SOURCES
from cbmcore.config.errors import UserError, unknown
from cbmcore.config.registry import is_builtin
from cbmcore.data.dataset import Dataset
from cbmcore.data.loading import load_dataset
from cbmcore.data.source import DataSource
from cbmcore.evaluation.curves.corrections import mean_curve, policy_part
from cbmcore.evaluation.needs import unmet_needs
from cbmcore.evaluation.part import Context
from cbmcore.evaluation.policies.policy import parse_policy
from cbmcore.exporting.exporter import Export, NeedsData, TrustMode, cut_to_budget
from cbmcore.exporting.figures import ScoredSamples
from cbmcore.exporting.prediction import Prediction
from cbmcore.exporting.predictor import Predictor
from cbmcore.exporting.preparation import Sample
from cbmcore.exporting.weights import Weights
from cbmcore.runtime.arrays import Array
from cbmcore.store.folder import Folder
from cbmcore.store.reading import read_row
from cbmcore.store.rows import Row
from cbmcore.store.schema import table_file, weights_file
from cbmcore.training.config import RunConfig, section_types, within
from cbmcore.training.run import Run

if TYPE_CHECKING:
    from cbmcore.store.results import StoredResults

Location = str | PathLike[str]
_PROVENANCE = ("run_id", "study", "arm", "seed", "data_fingerprint", "data_notes", "versions", "finished")


class SweptRun(Run):
    """A run restored from a sweep's weights."""

    def curve(self, policy: str = "prefix", split: str = "test", repeats: int = 3) -> Array:
        """The accuracy, or R², through the full head after 0, 1, 2 ... corrections.

        Args:
            policy: As in `eval.policies`.
            split: `"val"` or `"test"`.
            repeats: How often a random policy is simulated.
        """
        parsed = parse_policy(policy)
        seen = self.observe(split)
        unmet = unmet_needs(self.dataset, self.model.problem.concepts, type(self.model), self.model.config)
        for need in policy_part(parsed).needs:
            if need in unmet:
                raise UserError(f"{self.config.model.name} can't be corrected by {policy}: {unmet[need]}.")
        curve = mean_curve(seen, parsed, Context(self.observe, repeats))
        return curve.score.nanmean(0).cpu().numpy()

    def predict(self, sample: Sample, corrections: Mapping[str, object] | None = None) -> Prediction:
        """As `Predictor.predict`, with all of the run's concepts."""
        return self._predictor.predict(sample, corrections)

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(cut_to_budget(Weights.of(self), None, 0.9, {}))


@lru_cache(maxsize=2)
def planned_dataset(source: DataSource, path: str | None, fingerprint: str) -> Dataset:
    """The data, if it is still what a run was planned on."""
    dataset = load_dataset(source, Path(path) if path else None)
    if dataset.fingerprint != fingerprint:
        raise UserError(f"The data at {path} on {platform.node()} differs from the data that this run was planned on.")
    return dataset


@dataclass(frozen=True)
class Stored:
    """A committed run, and the store that holds it."""

    folder: Folder
    row: Row

    def config(self) -> dict[str, Any]:
        """Its dotted keys."""
        try:
            return self.config_for(self.row)
        except UserError as error:
            raise UserError(f"{error}\nIf it is your own, import its file first, or pass --study FILE.py.") from None

    def config_for(self, names: Mapping[str, Any]) -> dict[str, Any]:
        """Its values of the keys that the model and the dataset in `names` have. A key that is newer than the run is
        null in its row, and has its first default."""
        sections = section_types(names).values()
        config: dict[str, Any] = {}
        for section in sections:
            config |= {f"{section.prefix}.{name}": value for name, value in section.former_values().items()}
            for key, info in section.dotted_fields().items():
                if self.row.get(key) is not None or (key in self.row and NoneType in get_args(info.annotation)):
                    config[key] = self.row[key]
        return config

    def weights(self) -> Weights:
        row = self.row
        name = weights_file(self.row["run_id"])
        if not self.folder.exists(name):
            raise UserError(
                f"Run {row['run_id']} ({row['role']}, {row['status']}) kept no weights. Choose a replicate."
            )
        self.config()  # For its advice, if the model is the user's own and hasn't been imported.
        return Weights.from_bytes(self.folder.read(name), f"{self.folder}/{name}")

    def run_config(self) -> RunConfig:
        values = self.config()
        if not is_builtin(MODELS[values["model.name"]]) and self.folder.exists(weights_file(self.row["run_id"])):
            values |= self.weights().blueprint.model.dotted()  # A row holds a list as text, and the weights as it was.
        return RunConfig.parse(values)

    def dataset(self, data: Location | None = None) -> Dataset:
        """The data that it was trained on. `data` is where that is now, if it has moved."""
        path = self.row["data_path"] if data is None else str(Path(data).absolute())
        return planned_dataset(self.run_config().data, path, self.row["data_fingerprint"])

    def open(self, data: Location | None = None) -> SweptRun:
        return self.weights().restore(self.run_config(), self.dataset(data), self.row["seed"], SweptRun)

    def export(self, budget: int | None, target_accuracy: float, trust: TrustMode = "weighed") -> Export:
        """Cut its weights to a budget. Its data is read only if they lack something."""
        weights = self.weights()
        scored = self.scored_samples()
        provenance = self.provenance()
        if weights.lacks_its_rule:
            with suppress(UserError):  # Without its data, it keeps the calibration that it was stored with.
                run = self.open()
                weights = Weights.of(run, budget=budget)
                scored = ScoredSamples.of_run(run)
        settings = (budget, target_accuracy, provenance, scored, trust)
        try:
            return cut_to_budget(weights, *settings)
        except NeedsData as lack:
            try:
                run = self.open()
            except UserError as error:
                fix = "Export it where its data is, or take answers as facts with --trust full."
                raise UserError(f"{lack} Fitting that needs its data: {error}\n{fix}") from None
        return cut_to_budget(Weights.of(run, budget=budget), *settings)

    def scored_samples(self) -> ScoredSamples:
        def test_rows(table: str) -> list[Row]:
            if not self.folder.exists(table_file(table, self.row["run_id"])):
                return []
            return [
                row for row in self.folder.read_table(table, self.row["run_id"]).to_pylist() if row["split"] == "test"
            ]

        return ScoredSamples.of_rows(*map(test_rows, ("metrics", "sample_scores", "details")))

    def provenance(self) -> dict[str, Any]:
        facts = {key: self.row[key] for key in _PROVENANCE} | {"config": self.config()}
        facts["void"] = json.loads(self.row.get("void") or "[]")
        return facts | {key: json.loads(self.row[key]) for key in ("data_notes", "versions")}


def _results(location: Location, tables: list[str], run_ids: list[str] | None = None) -> "StoredResults":
    from cbmcore.store.reader import Reader  # Not at the top, so that a worker doesn't wait for pandas.

    return Reader(tables, run_ids).of([str(location)]).results()


def stored_in(results: "StoredResults", run_id: str) -> Stored:
    """Return a run of some results, with the study, the arm and the paths that it has now."""
    folder = results.files[run_id].folder
    row = read_row(folder, run_id)
    for entry in (entry for record in results.records.values() for entry in record.entries if entry.run_id == run_id):
        return Stored(folder, row | {"study": entry.labels.study, "arm": entry.labels.arm} | entry.fresh_columns)
    return Stored(folder, row)


def data_of_run(results: "StoredResults", run_id: str) -> Dataset:
    """Load a run's data. The run's model may be one of the user's that hasn't been imported."""
    stored = stored_in(results, run_id)
    config = stored.config_for({"data.name": stored.row["data.name"], "model.name": "cbm"})
    source = SOURCES[config["data.name"]].parse(within(config, "data"))
    return planned_dataset(source, stored.row["data_path"], stored.row["data_fingerprint"])


def find_run(location: Location, run_id: str) -> Stored:
    """The run whose id starts so, whether or not it is still in its study."""
    ids = {found for folder in Folder(str(location)).stores() for found in folder.run_ids()}
    matches = [found for found in ids if found.startswith(run_id)]
    if len(matches) > 1:
        raise UserError(f"{len(matches)} run ids start with '{run_id}'. Give more of the id.")
    if ids and not matches:
        raise unknown("run", run_id, ids)
    return stored_in(_results(location, [], matches), matches[0])


def choose_run(location: Location, budget: int | None, run_id: str | None) -> tuple[Stored, str]:
    """The run to export, and the rule that chose it unless the user did."""
    from cbmcore.store.best_run import best_run

    if run_id is not None:
        return find_run(location, run_id), ""
    results = _results(location, ["metrics"])
    run_id, rule = best_run(results, budget)
    return stored_in(results, run_id), rule
