"""From a checked grid point, a choice of its searched keys and a seed to a job."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from cbmcore.built_in import MODELS
from cbmcore.config.about import MATRYOSHKA, MINIMAL, About
from cbmcore.config.errors import UserError
from cbmcore.config.train import START_FROM
from cbmcore.data.checks.leaks import void_reasons
from cbmcore.data.test_sets import parse_test_sets
from cbmcore.evaluation.about import OF_PARTS, OF_POLICIES, OF_REALIGNMENT
from cbmcore.evaluation.catalogue import find_part, objective_spec
from cbmcore.evaluation.costs import read_costs
from cbmcore.evaluation.curves.interventions import geometric_levels
from cbmcore.evaluation.evaluator import EvalConfig
from cbmcore.evaluation.further_sets import TEST_SET_PREFIX
from cbmcore.parents import ParentRun
from cbmcore.store.record import Labels, StudyRecord
from cbmcore.store.runs import StoredRun
from cbmcore.training.config import RunConfig
from cbmcore.training.versions import training_version
from sweeps.engine.planning.commands import repeat_command
from sweeps.engine.planning.configs import ConfigChecker, Setup
from sweeps.engine.planning.evaluation_checks import unmet_by
from sweeps.engine.planning.job import Dispatch, Job, RunFacts, evaluation_of
from sweeps.engine.planning.lineage import Lineage
from sweeps.engine.planning.options import Options
from sweeps.engine.planning.parts import PartRequest, Requester
from sweeps.engine.planning.point import GridPoint
from sweeps.engine.planning.study_files import StudyFile


def sources_of(config: RunConfig, parts: Iterable[str]) -> list[str]:
    entries: list[object] = [config.model_type.about]
    for part in map(find_part, parts):
        policy = part.metrics[0].policy if part.metrics else None
        if policy:
            entries += [None if part.own_functions else OF_POLICIES[policy.name], policy.realign and OF_REALIGNMENT]
        elif not part.own_functions:
            entries.append(OF_PARTS.get(part.name))
    papers = [entry.source for entry in entries if isinstance(entry, About)]
    papers += [MATRYOSHKA, MINIMAL] if config.model.name == "minimal_matryoshka" else []
    return list(dict.fromkeys(filter(None, [config.data.origin(), *papers])))


@dataclass(frozen=True)
class JobFactory:
    """Makes the jobs of one study's sweep."""

    file: StudyFile
    options: Options
    out: str
    configs: ConfigChecker
    earlier: StudyRecord | None
    lineage: Lineage

    def replicate_id(self, point: GridPoint, params: dict[str, Any], seed: int) -> str:
        """Return the `run_id` that `make` would give, without the cost of making the job."""
        values = point.at(params)
        return self._setup_at(point, values).run_id(seed, point.parent_run(values, seed))

    def make(self, point: GridPoint, params: dict[str, Any], seed: int, trial: int | None = None) -> Job:
        """Make a replicate's job or, given the trial's number, a search trial's."""
        arm = point.arm
        is_trial = trial is not None
        values = point.at(params)
        setup = self._setup_at(point, values)
        config = setup.config
        parent = point.parent_run(values, None if is_trial else seed)
        files = _files_of(config)
        spelt_out = dict(files)
        if setup.test_sets:
            spelt_out["data.test_sets"] = ",".join(map(str, setup.test_sets))
        if parent:
            spelt_out[START_FROM] = point.starts[values[START_FROM]].parent.name
        values |= spelt_out
        if config.train.precision != "auto":
            values["train.precision"] = config.train.precision

        evaluation = evaluation_of(values)
        requester = self.configs.requester(setup, evaluation)
        parts = requester.requests(evaluation, arm.objectives, is_trial, setup.dataset)
        if not is_trial:
            parts |= requester.test_set_requests(self.configs.test_sets_of(setup), evaluation)
        can_prune = len(arm.objectives) == 1 and objective_spec(arm.objectives[0].metric.name).each_epoch
        keeps_replicate = self.options.keep == "replicates" or self.lineage.has_parent_arms
        report_seconds = 0 if self.options.is_watched else Dispatch.report_seconds
        return Job(
            run_id=setup.run_id(seed, parent),
            labels=self._labels(point, params, self._command(point, values, config, parent, seed), seed, trial),
            facts=self._facts(setup, arm.data_path, parts),
            values=values,
            config=config.dotted() | spelt_out,
            point=point.place,
            files=files,
            parts=parts,
            objectives=arm.objectives,
            score_levels=self.configs.checked[point].score_levels,
            out=self.out,
            modules=self.file.modules,
            parent=parent.address if parent and parent.run_id else None,
            prunable=is_trial and arm.options.prune and can_prune,
            keep_weights=self.options.keep == "all" or (keeps_replicate and not is_trial),
            dispatch=Dispatch(self.options.checkpoint_seconds, report_seconds),
        )

    def _setup_at(self, point: GridPoint, values: dict[str, Any]) -> Setup:
        if not point.is_searched and values == point.values:  # Its one corner is already checked.
            return self.configs.checked[point].corners[0]
        return self.configs.setup(values, point.arm.data_path)

    def _command(
        self, point: GridPoint, values: dict[str, Any], config: RunConfig, parent: ParentRun | None, seed: int
    ) -> str:
        """Return the command that repeats a run. It also pins the keys that the arm varies and this run didn't get."""
        unset = [key for key in (*point.searched_keys, *point.inert_axes) if key not in values]
        pinned = {key: value for key, value in values.items() if not key.startswith("eval.")}
        pinned |= {key: config.dotted()[key] for key in unset}
        if parent:
            pinned[START_FROM] = parent.address
        return repeat_command(self.file, point.arm.options, point.arm.name, seed, pinned)

    def _labels(self, point: GridPoint, params: dict[str, Any], command: str, seed: int, trial: int | None) -> Labels:
        arm = point.arm
        checked = self.configs.checked[point]
        not_varied = [*point.inert_axes, *(key for key in point.searched_keys if key not in params)]
        return Labels(
            study=self.file.name,
            preset=str(arm.options.preset),
            arm=arm.name,
            role="replicate" if trial is None else "search",
            seed=seed,
            command=command,
            objective_name=",".join(objective.label for objective in arm.objectives),
            search_id=checked.search_id if point.is_searched else None,
            searched=json.dumps(point.searched_keys),
            trial=trial,
            pooled_config=checked.pooled_config,
            pooled_data=checked.pooled_data,
            not_varied=json.dumps(not_varied) if not_varied else None,
        )

    def _facts(self, setup: Setup, data_path: str | None, parts: Iterable[str]) -> RunFacts:
        config = setup.config
        dataset = self.configs.load(config.data, data_path)
        count = config.concept_count(dataset)
        return RunFacts(
            config_id=setup.config_id,
            code=self.configs.code.key_of_config(config),
            training_version=training_version(config, dataset),
            data_fingerprint=dataset.fingerprint,
            test_set=dataset.test_set,
            data_path=data_path,
            data_notes=json.dumps([*setup.notes, *(f"Warning: {caution}" for caution in dataset.cautions)]),
            task="classification" if dataset.is_classification else "regression",
            classes=len(dataset.target.values),
            concepts=count,
            levels=config.model.levels(count),
            geometric_levels=geometric_levels(count),
            not_applicable=config.model_type.no_concepts,
            unmet_needs=json.dumps(list(unmet_by(config, dataset))),
            public_data=config.data.is_built_in,
            void=json.dumps(void_reasons(dataset)),
            known_concepts=dataset.known_on_test,
            labelled_rows=len(dataset.labelled(dataset.rows("train"))),
            unbalanced=dataset.is_unbalanced,
            positive=dataset.target.values[dataset.positive] if len(dataset.target.values) == 2 else "",
            split_sizes=json.dumps([len(dataset.rows(split)) for split in ("train", "val", "test")]),
            samples_key=dataset.samples_key,
            cites=json.dumps(sources_of(config, parts)),
        )

    def added_parts(self, job: Job, stored: StoredRun) -> dict[str, PartRequest]:
        """Return the parts that `cbmsweep evaluate` gave this run, which a sweep keeps up to date."""
        if not self.earlier or not self.earlier.added_parts:
            return {}
        requests: dict[str, PartRequest] = {}
        added = self.earlier.added_parts
        dataset = self.configs.opened(job)[1]
        costs = read_costs(job.values.get("eval.costs", ""))
        model = MODELS[job.config["model.name"]]
        requester = Requester(model, self.configs.code, costs, people=dataset.people_key, rule=dataset.rule_key)
        test_sets = {
            TEST_SET_PREFIX + further.name: further for further in parse_test_sets(self.earlier.added_test_sets)
        }
        for name in added.keys() & stored.parts.keys() - job.parts.keys():
            state = stored.parts[name]
            repeats = added[name].repeats or 1
            try:
                if name in test_sets:
                    loaded = {test_sets[name]: self.configs.load_test_set(test_sets[name], dataset)}
                    evaluation = EvalConfig.parse({"policies": added[name].policies, "repeats": repeats})
                    requests |= requester.test_set_requests(loaded, evaluation)
                else:
                    requests[name] = requester.request(find_part(name), repeats, state.with_scores)
            except UserError:  # A metric from another of the user's files, or a test set that has moved.
                if state.key == added[name] and state.key.rule in ("", requester.rule):
                    requests[name] = PartRequest(state)
        return requests


def _files_of(config: RunConfig) -> dict[str, str]:
    """Return the absolute path of each file that a config names, by its key."""
    return {
        f"{section.prefix}.{name}": str(path.absolute())
        for section in config.sections
        for name, path in section.paths().items()
    }
