"""Every public function says what it takes, and has an example that works."""

import doctest
import inspect
import shutil

import numpy as np
import pytest
import torch

import analysis
import cbmcore
import sweeps

from support import sweep_here

PUBLIC = {
    f"{package.__name__}.{name}": getattr(package, name)
    for package in (cbmcore, analysis, sweeps)
    for name in package.__all__
}
PUBLIC["sweeps.Study.run"] = sweeps.Study.run
FUNCTIONS = [name for name, item in PUBLIC.items() if inspect.isfunction(item)]
WITH_EXAMPLES = [name for name, item in PUBLIC.items() if ">>>" in (item.__doc__ or "")]


@pytest.fixture(scope="module")
def folder(table, tmp_path_factory):
    """What the examples take for granted: `table.csv`, and a study of it in `results/example`."""
    folder = tmp_path_factory.mktemp("examples")
    arms = [sweeps.Arm(name, {"model.name": name}) for name in ("cbm", "matryoshka")]
    study = sweeps.Study("?", arms, {"data.name": "table", "train.epochs": 15, "train.lr": 0.03}, 2, name="example")
    sweep_here(study, folder / "results/example", data=shutil.copy(table, folder / "table.csv"))
    return folder


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_documents_each_argument_and_has_an_example(name):
    arguments = set(inspect.signature(PUBLIC[name]).parameters) - {"self"}
    assert {argument for argument in arguments if f"    {argument}: " not in PUBLIC[name].__doc__} == set()
    assert name in WITH_EXAMPLES


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_example(name, folder, monkeypatch):
    monkeypatch.chdir(folder)
    names = {"cbmcore": cbmcore, "analysis": analysis, "np": np, "torch": torch} | vars(sweeps)
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, 0)
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example).failed == 0
