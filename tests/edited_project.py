"""A small study in a file, which a test edits and runs as a researcher would."""

import re

import analysis
import cbmcore

from support import ROOT, blobs, fresh_study, invoke, sweep_here

STUDY = """
from cbmcore import register_loss, register_metric
from sweeps import Arm, Choice, LogUniform, Study


@register_metric("mine")
def mine(seen, observe):
    return {"mine": 0.1}


@register_loss("penalty")
def penalty(model, state, batch):
    return 0.0 * state.square().mean()


STUDY = Study(
    question="Does dropout help?",
    arms=[Arm("a"), Arm("b", {"model.dropout": 0.1})],
    base={"data.name": "table", "model.name": "cbm", "train.epochs": 3, "train.lr": 0.03, "eval.metrics": "mine"},
    seeds=3,
)
"""
SEARCHED = 'Arm("a", search={"train.lr": LogUniform(1e-3, 0.3), "model.concept_weight": Choice(0.01, 3)})'


class Project:
    """A study file, its table and its store."""

    def __init__(self, folder):
        self.file, self.table, self.out = folder / "edited_study.py", folder / "t.csv", folder / "o"
        self.file.write_text(STUDY)
        blobs(240).to_csv(self.table, index=False)

    def edit(self, old, new):
        assert old in self.file.read_text()
        self.file.write_text(self.file.read_text().replace(old, new))

    def run(self, **options):
        return sweep_here(self.file, self.out, data=self.table, **options)

    def command(self, *arguments):
        fresh_study(self.file)
        return invoke(*arguments, "--study", self.file)

    def results(self, **options):
        return analysis.load(self.out, **options)

    def table_of(self, key, study="edited_study", **options):
        return analysis.tables(self.results(**options))[f"{study}/{key}"].set_index("Model")

    def recipe(self):
        """What the pandas recipe in the docs gives."""
        (code,) = re.findall(
            r"```python\n(import pandas as pd\n.*?)```", (ROOT / "docs/reference/store.md").read_text(), re.S
        )
        variables = {}
        exec(code.replace("results/demo", str(self.out)), variables)
        return variables["values"]

    def exported_run(self):
        return cbmcore.Predictor(cbmcore.export(self.out, self.out.with_name("model"))).description["provenance"][
            "run_id"
        ]
