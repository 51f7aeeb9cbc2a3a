"""Showing a sweep to Tune callbacks: they see runs and plain metrics, and their errors cost no run."""

from collections.abc import Callable
from functools import partialmethod
from typing import Any, Self

from ray import tune

from sweeps.engine.ray.trial import MESSAGE

TIMING = "timing"
PACK = "pack"
_MOST_ERRORS = 3


class NeverCopied:
    """A mixin that stops Tune from copying and pickling an object. The store, not Tune, restores a sweep."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()

    def __deepcopy__(self, memo: object) -> Self:
        return self


class Observer(NeverCopied, tune.Callback):
    """A wrapper that passes Tune's events on to a user's callback.

    After a few errors the callback is dropped, since one that waits for a dead server holds up every run.
    """

    def __init__(self, callback: tune.Callback, warn: Callable[[str], None]) -> None:
        self._callback = callback
        self._warn = warn
        self._errors = 0
        self._latest: dict[str, dict[str, Any]] = {}

    def _forward(self, event: str, **info: Any) -> None:
        if self._errors >= _MOST_ERRORS or ("trial" in info and _is_no_run(info["trial"])):
            return
        if "trials" in info:
            info["trials"] = [trial for trial in info["trials"] if not _is_no_run(trial)]
        try:
            getattr(self._callback, event)(**info)
        except Exception as error:
            self._errors = _MOST_ERRORS if event == "setup" else self._errors + 1
            outcome = "The sweep goes on without it." if self._errors == _MOST_ERRORS else "The sweep goes on."
            cause = str(error).partition("\n")[0][:300]
            self._warn(f"{type(self._callback).__name__}.{event} raised {type(error).__name__}: {cause}. {outcome}")

    def on_trial_result(self, *, trial: Any, result: dict[str, Any], **info: Any) -> None:
        """Forward a result, with the epoch as its step.

        A run's last result repeats its last epoch, and adds the objective.
        """
        shown = {name: value for name, value in result.items() if name != MESSAGE}
        if "epoch" in shown:
            self._latest[trial.trial_id] = shown
        elif "objective" in shown:
            shown = self._latest.get(trial.trial_id, {}) | shown
        else:
            return
        self._forward(
            "on_trial_result", trial=trial, result=shown | {"training_iteration": shown.get("epoch", 0)}, **info
        )

    def _end(self, event: str, *, trial: Any, **info: Any) -> None:
        self._latest.pop(trial.trial_id, None)
        self._forward(event, trial=trial, **info)

    setup = partialmethod(_forward, "setup")
    on_step_begin = partialmethod(_forward, "on_step_begin")
    on_step_end = partialmethod(_forward, "on_step_end")
    on_trial_start = partialmethod(_forward, "on_trial_start")
    on_trial_recover = partialmethod(_forward, "on_trial_recover")
    on_trial_complete = partialmethod(_end, "on_trial_complete")
    on_trial_error = partialmethod(_end, "on_trial_error")
    on_experiment_end = partialmethod(_forward, "on_experiment_end")


def _is_no_run(trial: Any) -> bool:
    return trial.config["role"] in (TIMING, PACK)
