"""The control and the reference in the table and the plot against the number of labelled rows."""

import pytest

import analysis
from analysis.artefacts import data_ablations
from analysis.stats.sections import sections
from sweeps import Arm, Study

from support import sweep_here

AREA = "Correction area, random (%)"


@pytest.fixture(scope="module")
def results(table, tmp_path_factory):
    out = tmp_path_factory.mktemp("few")
    grid = {"data.concept_fraction": [0.1, 1]}
    arms = [
        Arm("cbm", {"model.name": "cbm", "eval.policies": "random"}, grid),
        Arm("probe", {"model.name": "probe", "eval.policies": "counted_random"}, grid),
    ]
    sweep_here(Study("?", arms, {"data.name": "table", "train.epochs": 3}, seeds=1), out, data=table)
    return analysis.load(out)


def stored(results, arm, metric):
    """The test values of an arm's runs, from the fewest labels to the most."""
    runs = results.runs[results.runs.arm == arm].sort_values("labelled_rows")
    values = results.metrics.query("split == 'test' and metric == @metric").set_index("run_id").value
    return [values[run_id] for run_id in runs.run_id]


def shown(table, model, column):
    return [next(iter(cell.values.values())) for cell in table.cells[table.cells.Model == model][column]]


def test_each_number_of_labels_has_the_f1_of_the_commonest_values(results):
    table, _ = data_ablations.artefacts(*sections(results))
    found = shown(table, "Each class's commonest values", "Concept macro F1 (%)")
    assert found == stored(results, "cbm", "probe_concept_macro_f1")
    assert found != stored(results, "cbm", "concept_macro_f1")


def test_the_control_has_the_area_of_its_counted_table_in_the_table_and_the_plot(results):
    table, plot = data_ablations.artefacts(*sections(results))
    areas = stored(results, "probe", "correction_auc@counted_random")
    assert shown(table, "probe", AREA) == areas
    (axes,) = (axes for axes in plot.figure().axes if axes.get_ylabel() == AREA)
    (line,) = (line for line in axes.lines if line.get_label() == "probe")
    assert list(line.get_ydata()) == pytest.approx([100 * area for area in areas])
