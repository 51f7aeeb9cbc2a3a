"""A search that is given as a function of an Optuna trial. Before the sweep it is tried on random trials."""

import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from cbmcore.config.digests import digest
from cbmcore.config.errors import UserError
from sweeps.engine.planning.options import as_text, plain_value
from sweeps.engine.planning.quiet_optuna import quietly

if TYPE_CHECKING:
    import optuna

Params = dict[str, Any]
_TRIALS = 200


@dataclass(frozen=True)
class SearchFunction:
    """A user's search function, and what it returned for some random trials."""

    function: Callable[[Any], Mapping[str, Any]]
    description: str
    """How an error names it."""
    fixed: Params = field(default_factory=dict)
    """The Optuna parameters that `--set` or a grid has fixed, so that the function takes the matching branch."""
    closed_keys: frozenset[str] = frozenset()
    """The config keys that it returns in vain, since they are fixed or have no effect."""
    samples: tuple[tuple[Params, Params], ...] = ()
    """For each random trial, Optuna's parameters and the config keys that they gave."""

    @classmethod
    def tried(cls, function: Callable[[Any], Mapping[str, Any]], arm: str) -> Self:
        name = getattr(function, "__name__", repr(function))
        return cls(function, f"Arm {arm}: its search function {name}")._sampled()

    @quietly()
    def _sampled(self) -> Self:
        import optuna

        sampler = optuna.samplers.PartialFixedSampler(self.fixed, optuna.samplers.RandomSampler(0))
        study = optuna.create_study(sampler=sampler)
        samples = []
        for _ in range(_TRIALS):
            trial = study.ask()
            keys = self._call(trial)
            samples.append((trial.params, keys))
        return replace(self, samples=tuple(samples))

    def _call(self, trial: "optuna.Trial") -> Params:
        try:
            keys = self.function(trial)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            place = f", at line {frames[1].lineno} of {frames[1].filename}" if len(frames) > 1 else ""
            raise UserError(f"{self.description} raised {type(error).__name__}: {error}{place}.") from None
        if not isinstance(keys, Mapping) or not all(isinstance(key, str) for key in keys):
            raise UserError(f"{self.description} must return a dict of config keys and their values, not {keys!r}.")
        return plain_value(keys)

    def propose(self, trial: "optuna.Trial") -> Params:
        return self._open(self._call(trial))

    def _open(self, keys: Params) -> Params:
        return {key: value for key, value in keys.items() if key not in self.closed_keys}

    def given(self, values: Params) -> Self:
        """Return the search that is left when some config keys are fixed."""
        fixed = {}
        for key in values.keys() & self.keys:
            having = [(parameters, keys) for parameters, keys in self.samples if key in keys]
            matching = [keys[key] for _, keys in having if as_text(keys[key]) == as_text(values[key])]
            for name in having[0][0]:
                if matching and all(parameters.get(name) == keys[key] for parameters, keys in having):
                    fixed[name] = matching[0]
        narrowed = replace(self, fixed=fixed)._sampled() if fixed else self
        return narrowed.without(values)

    def without(self, keys: Collection[str]) -> Self:
        return replace(self, closed_keys=self.closed_keys.union(keys))

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for _, keys in self.samples for key in self._open(keys)))

    @property
    def identity(self) -> str:
        """A key of what it proposes. Rewriting the function changes that only if its ranges change."""
        results = [self._open(keys) for _, keys in self.samples]
        return digest([{key: f"{v:.6g}" if isinstance(v, float) else v for key, v in keys.items()} for keys in results])

    def corners(self) -> list[Params]:
        """Return one result for each combination of choices, and those with each number's least and greatest value."""
        results = [self._open(keys) for _, keys in self.samples]
        by_choices: dict[str, Params] = {}
        for keys in results:
            choices = {key: "number" if _is_number(value) else value for key, value in keys.items()}
            by_choices.setdefault(repr(choices), keys)
        corners = list(by_choices.values())
        for key in self.keys:
            ordered = sorted((keys for keys in results if _is_number(keys.get(key))), key=lambda keys: keys[key])
            corners += [keys for keys in ordered[:1] + ordered[-1:] if keys not in corners]
        return corners


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
