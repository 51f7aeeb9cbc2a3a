"""What Optuna's dashboard shows of a search: each trial with its run id, and its validation values by epoch.

The study that proposes and prunes knows a trial only at its rungs, so the dashboard gets a study of its own.
"""

from datetime import datetime

import optuna
from optuna.storages import BaseStorage
from optuna.trial import TrialState

from cbmcore.store.runs import StoredRun
from cbmcore.store.writer import Store
from sweeps.engine.execution.measuring import watched_metric
from sweeps.engine.planning.quiet_optuna import quietly
from sweeps.engine.scheduling.search import Search

_STATES = {"done": TrialState.COMPLETE, "pruned": TrialState.PRUNED}


class SearchDisplay:
    """Copies one search's trials to an Optuna storage."""

    @quietly()
    def __init__(self, search: Search, store: Store, storage: BaseStorage) -> None:
        self._search = search
        self._store = store
        self._storage = storage
        self._metric = watched_metric(search.point.arm.objectives[0])
        self._study = storage.create_new_study(search.study.directions, f"{search.point.arm.name} {search.id[:6]}")
        storage.set_study_user_attr(self._study, "values by epoch", f"validation {self._metric}")
        self._running: dict[int, int] = {}
        """By a trial's number, its id in the storage."""

    def _template(self, number: int, run_id: str, **ending: object) -> optuna.trial.FrozenTrial:
        trial = self._search.open[number]
        unused = self._search.point.space.keys() - self._search.proposals[number].keys()
        names = [name for name in trial.params if name not in unused]
        return optuna.trial.create_trial(
            params={name: trial.params[name] for name in names},
            distributions={name: trial.distributions[name] for name in names},
            user_attrs={"run_id": run_id},
            **ending,  # type: ignore[arg-type]
        )

    def begin(self, number: int, run_id: str) -> None:
        template = self._template(number, run_id, state=TrialState.RUNNING)
        template.datetime_start = datetime.now()
        self._running[number] = self._storage.create_new_trial(self._study, template)

    def report(self, number: int, epoch: int, validation: dict[str, float]) -> None:
        if self._metric in validation:
            self._storage.set_trial_intermediate_value(self._running[number], epoch, validation[self._metric])

    def end(self, number: int, run: StoredRun) -> None:
        """Show how a trial ended. Call it before the search is told."""
        state = _STATES.get(run.status, TrialState.FAIL)
        values = [value for value in run.objectives if value is not None] if run.status == "done" else None
        by_epoch = self._store.validation_history(run.run_id, self._metric)
        if number not in self._running:
            template = self._template(number, run.run_id, state=state, values=values, intermediate_values=by_epoch)
            self._storage.create_new_trial(self._study, template)
            return
        trial_id = self._running.pop(number)
        shown = self._storage.get_trial(trial_id).intermediate_values
        for epoch in sorted(by_epoch.keys() - shown.keys()):
            self._storage.set_trial_intermediate_value(trial_id, epoch, by_epoch[epoch])
        self._storage.set_trial_state_values(trial_id, state, values)
