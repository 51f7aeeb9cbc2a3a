"""Finding the stored runs that `train.start_from` names, as `RESULTS#ARM` or `RESULTS#RUN_ID`."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from cbmcore.config.digests import digest
from cbmcore.config.errors import UserError, unknown, without_credentials
from cbmcore.config.train import START_FROM
from cbmcore.exporting.weights import Weights
from cbmcore.store.folder import Folder
from cbmcore.store.reading import read_records, read_row
from cbmcore.store.record import Entry
from cbmcore.store.schema import weights_file
from cbmcore.swept import Stored
from cbmcore.training.parent import ParentFacts, ParentWeights

_NOT_INHERITED = (START_FROM, "train.precision", "data.draw")


@dataclass(frozen=True, eq=False)
class ParentRun:
    """One run whose weights a child may start from."""

    location: str
    run_id: str
    """Empty for a run that is only planned."""
    seed: int
    settings: dict[str, Any]
    data_fingerprint: str = ""

    @property
    def address(self) -> str:
        return f"{self.location}#{self.run_id}"

    def inherited(self, *prefixes: str) -> dict[str, Any]:
        """Return the settings with these prefixes that a child takes over."""
        return {key: v for key, v in self.settings.items() if key.startswith(prefixes) and key not in _NOT_INHERITED}

    def require_weights(self) -> None:
        if not Folder(self.location).exists(weights_file(self.run_id)):
            raise UserError(
                f"The parent {Folder(self.location)}#{self.run_id} kept no weights. Only replicates keep theirs, "
                "unless --keep says otherwise."
            )

    def facts(self) -> ParentFacts:
        self.require_weights()
        return ParentFacts.of_weights(load_parent(self.address), self.data_fingerprint)


@dataclass(frozen=True, eq=False)
class Parent:
    """The replicates of one config. Each child starts from one of them."""

    key: str
    """What the id of a child's config covers. It holds no path."""
    name: str
    """What a child's results give as its `train.start_from`."""
    runs: tuple[ParentRun, ...]
    place: dict[str, Any] = field(default_factory=dict)
    """Its values on its own arm's grid."""

    def on_draw(self, draw: int | None) -> list[ParentRun]:
        return [run for run in self.runs if draw is not None and run.settings.get("data.draw") == draw]

    def run_for(self, seed: int, draw: int | None = None) -> ParentRun:
        """Return the run on the child's own fold or draw, else the one with its seed, else any."""
        with_its_seed = [run for run in self.runs if run.seed == seed]
        return (self.on_draw(draw) or with_its_seed or [self.runs[seed % len(self.runs)]])[0]


def parents_among(name: str, location: str, entries: Iterable[Entry]) -> list[Parent]:
    """Group an arm's finished replicates by their config. A search's winners keep their order, the best first."""
    by_config: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_config[digest(entry.labels.pooled_config or entry.config_id, entry.training_version)].append(entry)
    parents: list[Parent] = []
    for key, replicates in by_config.items():
        runs = [ParentRun(location, e.run_id, e.labels.seed, e.config, e.data_fingerprint) for e in replicates]
        place = replicates[0].point
        rank = 1 + sum(parent.place == place for parent in parents)
        ranked_name = name if rank == 1 else f"{name} (winner {rank})"
        parents.append(Parent(key, ranked_name, tuple(sorted(runs, key=lambda run: run.seed)), place))
    return parents


def find_parents(address: str) -> list[Parent]:
    """Return the one run that an address names, or each reported config of the arm that it names."""
    location, _, name = address.rpartition("#")
    if not location or not name:
        raise UserError(
            f"{START_FROM}={without_credentials(address)} must be RESULTS#ARM or RESULTS#RUN_ID. In a study, an arm's "
            "config may also have #ARM, for an earlier arm."
        )
    folders = Folder(location).stores()
    if not folders:
        raise UserError(f"{START_FROM} names {Folder(location)}, which holds no finished runs.")
    records = [(folder, record) for folder in folders for record in read_records(folder)]
    having = [(folder, record) for folder, record in records if name in record.arms]
    if len(having) > 1:
        raise UserError(f"{len(having)} studies in {Folder(location)} have the arm {name}. Name one study's folder.")
    if not having:
        return [_one_run(folders, name, [arm for _, record in records for arm in record.arms])]

    ((folder, record),) = having
    if name in record.pending_by_arm(dict.fromkeys(folder.run_ids(), "done")):
        raise UserError(f"The arm {name} in {folder} is unfinished. Run its study to the end first.")
    finished = []
    for entry in record.entries:
        if (entry.labels.arm, entry.labels.role) == (name, "replicate"):
            stored = Stored(folder, read_row(folder, entry.run_id))
            if stored.row["status"] == "done":
                finished.append(replace(entry, config=stored.config(), training_version=stored.row["training_version"]))
    if not finished:
        raise UserError(f"No replicate of the arm {name} in {folder} has finished, so none can be a parent.")
    return parents_among(f"{folder}#{name}", folder.location, finished)


def _one_run(folders: list[Folder], start_of_id: str, arms: list[str]) -> Parent:
    matches = [(folder, run_id) for folder in folders for run_id in folder.run_ids() if run_id.startswith(start_of_id)]
    if not matches:
        raise unknown("arm or run to start from:", start_of_id, arms)
    if len({run_id for _, run_id in matches}) > 1:
        raise UserError(f"{len(matches)} run ids start with '{start_of_id}'. Give more of the id.")
    folder, run_id = matches[0]
    row = read_row(folder, run_id)
    run = ParentRun(folder.location, run_id, row["seed"], Stored(folder, row).config(), row["data_fingerprint"])
    key = digest(row.get("pooled_config") or row["config_id"], row["training_version"])
    return Parent(key, f"{folder}#{run_id}", (run,))


def load_parent(address: str) -> ParentWeights:
    """Read the weights of the run at a `ParentRun.address`."""
    location, _, run_id = address.rpartition("#")
    folder = Folder(location)
    name = weights_file(run_id)
    if not folder.exists(name):
        raise UserError(f"The weights of the parent {folder}#{run_id} are missing.")
    weights = Weights.from_bytes(folder.read(name), f"{folder}/{name}")
    return ParentWeights(weights.blueprint, weights.network, weights.exposure)
