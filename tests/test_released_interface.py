"""A program written against an earlier release keeps working. samples/v1/interface.json lists what it may use."""

import inspect
import json
import pkgutil
import re
from dataclasses import replace

import pytest
import typer

from sweeps.cli.app import app
from sweeps.engine.planning.options import Options
from sweeps.engine.planning.plan import Plan
from sweeps.engine.planning.study import pick
from sweeps.protocols import AS_PUBLISHED

from support import ROOT, SAMPLES, fresh_study

RELEASED = json.loads((SAMPLES / "v1/interface.json").read_text())
UPGRADE_STEPS = {"custom": {"train.balance_classes": False, "train.weight_decay": 0.01}}  # As in the changelog.


def test_every_released_name_takes_its_arguments_in_their_order():
    for name, arguments in RELEASED["names"].items():
        found = pkgutil.resolve_name(name)
        if arguments:
            parameters = [p for p in inspect.signature(found).parameters.values() if p.name != "self"]
            assert [p.name for p in parameters if p.name in arguments] == arguments, name
            added = [p for p in parameters if p.name not in arguments]
            assert all(p.default is not p.empty for p in added), name
            assert all(p.kind == p.KEYWORD_ONLY or parameters.index(p) >= len(arguments) for p in added), name


def test_every_released_flag_exists():
    commands = typer.main.get_command(app).commands
    for name, flags in RELEASED["flags"].items():
        assert set(flags) <= {flag for p in commands[name].params for flag in (*p.opts, *p.secondary_opts)}


@pytest.mark.parametrize(("name", "ids"), json.loads((SAMPLES / "v1/ids.json").read_text()).items())
def test_runs_and_searches_keep_their_ids(name, ids, table):
    study = fresh_study(str(ROOT / "examples/tanh_cbm.py") if name == "tanh_cbm" else name)
    base = pick(study.study.base, "smoke") | AS_PUBLISHED | UPGRADE_STEPS.get(name, {})
    arms = [arm for arm in pick(study.study.arms, "smoke") if not re.search("evidence|probe|ours", arm.name)]
    objective = "score" if name in ("demo", "custom") else study.study.objective
    study = replace(study, study=replace(study.study, base=base, arms=arms, objective=objective))
    plan = Plan(study, "smoke", Options(data=table if name == "custom" else None), "")
    now = [plan.search_id(v) if v.space else plan.jobs.make(v, {}, 0).run_id for v in plan.points]
    changed = [point.arm.name for point, new, old in zip(plan.points, now, ids, strict=True) if new != old]
    assert changed == [arm.name for arm in arms if arm.name == "hard"]  # The changelog has it trained again.
