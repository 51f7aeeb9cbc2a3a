"""Tables that a careless reader gets wrong without a word. Each folder of samples/tables stands for a kind of fault."""

import shutil

import numpy as np
import pandas as pd
import pytest

import analysis
import cbmcore
from analysis.report import command as report
from cbmcore import UserError
from cbmcore.data.summary.describe import warnings
from sweeps import Arm, Study
from sweeps.protocols import AS_PUBLISHED

from support import SAMPLES, cli, invoke, sweep_here

TABLES = SAMPLES / "tables"


@pytest.fixture
def described(tmp_path):
    def load(case, description, **keys):
        folder = shutil.copytree(TABLES / case, tmp_path / case, dirs_exist_ok=True)
        (folder / "dataset.yaml").write_text(description)
        return cbmcore.load("table", folder / "dataset.yaml", **keys)

    return load


def plain(file, **keys):
    return cbmcore.load("table", TABLES / file, **keys)


def said(dataset):
    return "\n".join([*dataset.notes, *warnings(dataset)])


def cells(file, column):
    return pd.read_csv(TABLES / file, dtype=str, keep_default_na=False)[column]


def measured(file, metric, seeds=(0,), **keys):
    config = {"data.name": "table", "model.name": "cbm", "train.lr": 0.02, "train.epochs": 100} | keys
    runs = [cbmcore.train(config, TABLES / file, seed) for seed in seeds]
    return np.mean([cbmcore.evaluate(run)[metric, run.model.levels[-1]] for run in runs])


def test_subject_in_train_and_test():
    file = "subject_in_train_and_test/t.csv"
    for keys in ({}, {"ignore": "subject"}):
        with pytest.raises(UserError, match=r"'subject' \(30 values.* may name subjects"):
            plain(file, **keys)
    assert said(plain(file, group="subject")) == ""
    assert measured(file, "concept_accuracy", **{"data.ignore": "subject", "data.group": "none"}) > 0.9
    assert measured(file, "concept_accuracy", range(4), **{"data.folds": 4, "data.group": "subject"}) < 0.65
    assert plain("subject_in_train_and_test/by_subject.csv", group="subject").groups is not None


def test_feature_scale():
    millions, dollars = (measured(f"feature_scale/{unit}.csv", "accuracy") for unit in ("millions", "dollars"))
    assert millions == pytest.approx(dollars, abs=0.011)
    assert millions > 0.7


def test_sparse_concept_ranks_first():
    file = TABLES / "sparse_concept_ranks_first/t.csv"
    for split in ("train", "all"):
        assert cbmcore.rank("table", file, split=split, categorical="remark").concept[2] == "remark"
    printed = invoke("rank", "custom", "--data", file, "--set", "data.categorical=remark")
    assert "Warning: 1 concept(s) are known in few of the 200 rows" in printed


@pytest.mark.parametrize("order", ["mrmr", "relevance"])
def test_constant_ranks_early(order):
    ranking = cbmcore.rank("table", TABLES / "constant_ranks_early/t.csv", order=order)
    assert ranking.concept.tolist() == ["sour", "soft", "always"]


def test_no_inputs(tmp_path):
    with pytest.raises(UserError, match=r"'feature_x0' .* holds many numbers: `features`"):
        plain("no_inputs/feature_underscore.csv")
    with pytest.raises(UserError, match=r"no inputs.*`image`.*`feature:NAME`.*data.text.*`features`"):
        sweep_here("custom", tmp_path, data=TABLES / "no_inputs/t.csv")


def test_repeated_set():
    describe = ["describe", "custom", "--data", TABLES / "repeated_set/t.csv"]
    assert "Concepts             1 in" in invoke(*describe, "--set", "data.ignore=ward", "--set", "data.ignore=scanner")
    with pytest.raises(UserError, match=r"'wart'. Did you mean 'ward'\?\n.*'scaner'. Did you mean 'scanner'"):
        invoke(*describe, "--set", "data.ignore=wart", "--set", "data.ignore=scaner")
    assert "takes the place of" in invoke(*describe, "--set", "data.split_seed=1", "--set", "data.split_seed=2")


def test_split_files(described):
    tables = "table: {train: train.csv, valid: val.csv, test: test.csv}\ntarget: label"
    data = described("split_files", tables, group="none")
    assert np.bincount(data.split).tolist() == [40, 12, 20]
    data = described(
        "split_files", "table: coded.csv\ntarget: label\nsplit: {values: {0: train, 1: val, 2: test}}", group="none"
    )
    assert data.split.tolist() == cells("split_files/coded.csv", "split").astype(int).tolist()
    files = [word for name in ("train", "val", "test") for word in ("--data", TABLES / f"split_files/{name}.csv")]
    assert "--data is given 3 times" in cli("run", "custom", *files, expect=2)


@pytest.mark.parametrize("file", ["ones.csv", "ticks.csv"])
def test_blank_means_no(file, described):
    with pytest.raises(UserError, match=r"'ticked': '' may mean no or unknown.*`blank: 0`.*20 rows"):
        plain(f"blank_means_no/{file}")
    data = described(
        "blank_means_no", f"table: {file}\ntarget: label\nconcepts: {{ticked: {{blank: 0}}}}", giveaways="keep"
    )
    assert data.concepts[0].kind == "binary"
    assert not data.cautions
    assert data.concept_values[:, 0].tolist() == (cells(f"blank_means_no/{file}", "ticked") != "").tolist()


@pytest.mark.parametrize(
    ("file", "column", "code", "kind"),
    [
        ("grade.csv", "grade", "-1", "continuous"),
        ("three_way.csv", "swollen", "-1", "binary"),
        ("words.csv", "size", "not recorded", "continuous"),
        ("words.csv", "ringed", "does not apply", "binary"),
    ],
)
def test_missing_codes(file, column, code, kind, described):
    with pytest.raises(UserError) as refusal:
        plain(f"missing_codes/{file}", unassigned="concepts")
    message = str(refusal.value)
    assert f"'{code}'" in message
    assert f"'{column}'" in message
    assert "`unknown" in message
    data = described("missing_codes", f"table: {file}\ntarget: label\nconcepts: {{{column}: {{unknown: [{code}]}}}}")
    assert data.concepts[0].kind == kind
    assert np.isnan(data.concept_values[:, 0]).tolist() == (cells(f"missing_codes/{file}", column) == code).tolist()


@pytest.mark.parametrize(
    ("file", "warning", "settings"),
    [
        ("case.csv", "'A' (89) = 'a' (90) in 'label'", "exact: true"),
        ("case.csv", "`exact: true`", "values: {a: a, A: A, b: b, B: B}"),
        ("icd.csv", "'250.00' (105) = '250.0' (89) = '250' (90)", "exact: true"),
        ("codes.csv", "may be classes or amounts", "kind: categorical"),
        ("NAclass.csv", "'NA' is empty or unknown", "unknown: []"),
    ],
)
def test_merged_values_in_the_target(file, warning, settings, described):
    try:
        message = said(plain(f"merged_values/{file}"))
    except UserError as error:
        message = str(error)
    assert warning in message
    data = described("merged_values", f"table: {file}\ntarget: {{column: label, {settings}}}")
    assert [data.target.values[label] for label in data.labels] == cells(f"merged_values/{file}", "label").tolist()
    assert not data.cautions


def test_merged_values_in_concepts(described):
    with pytest.raises(UserError, match=r"'c1': 'NA' may mean unknown.*182 rows"):
        plain("merged_values/plusminus.csv")
    data = plain("merged_values/plusminus.csv", ignore="c1")
    assert data.concept_values[:, 0].tolist() == (cells("merged_values/plusminus.csv", "c0") == "+").tolist()
    data = described("merged_values", "table: plusminus.csv\ntarget: label\nconcepts: {c1: {unknown: []}}")
    assert data.concepts[0].values == ("EU", "NA")
    assert not np.isnan(data.concept_values).any()


def test_joined_values(described):
    edge = cells("joined_values/t.csv", "edge")
    description = "table: t.csv\ntarget: label\nconcepts: {edge: {separator: '&'}}"
    with pytest.raises(UserError, match=r"may list values.*`separator: '&'`"):
        plain("joined_values/t.csv", categorical="label")
    data = described("joined_values", description, categorical="label")
    assert [(c.name, c.group) for c in data.concepts] == [(f"edge::{v}", "edge") for v in ("faint", "jagged", "lobed")]
    np.testing.assert_equal(data.concept_values, edge.str.get_dummies("&"))
    with pytest.raises(UserError, match="one class a sample"):
        described("joined_values", "table: t.csv\ntarget: {column: label, separator: '|'}")


@pytest.mark.parametrize("how", ["target: {column: label, other: drop}", "target: {column: label, blank: drop}"])
def test_blank_target(how, described):
    with pytest.raises(UserError, match=r"`other: drop`.*10 rows"):
        plain("blank_target/t.csv")
    data = described("blank_target", f"table: t.csv\n{how}")
    assert (len(data), data.notes) == (20, ("10 rows were dropped whose 'label' is blank.",))


def test_merge_values(described):
    target = "target: {column: label, values: {'rot*': rot, scab: scab}, other: drop}"
    concepts = "concepts: {mesh: {values: {none: 0, '* regular': 0, '* ragged': 1}}}"
    data = described("merge_values", f"table: t.csv\n{target}\n{concepts}")
    assert (data.target.values, np.bincount(data.labels).tolist()) == (("rot", "scab"), [22, 6])
    kept = cells("merge_values/t.csv", "label") != "bruise"
    assert (
        data.concept_values[:, 0].tolist() == cells("merge_values/t.csv", "mesh")[kept].str.endswith("ragged").tolist()
    )


def test_image_folder(described):
    data = described("image_folder", "table: tables/t.csv\ntarget: label\nimage: pictures/{image}.png")
    assert len(data) == 12
    assert data.inputs.names[3] == "pictures/leaf3.png"
    assert data.inputs.present().all()


def test_class_matrix(described):
    keys = {"test_fraction": 0.34, "val_fraction": 0.5}
    data = described("class_matrix", "table: classes.csv\ntarget: label\nimage_folders: .", **keys)
    assert len(data) == 9
    for path, label, concepts in zip(data.inputs.paths(), data.labels, data.concept_values.tolist(), strict=True):
        assert path.parent.name == data.target.values[label]
        assert concepts == {"moth": [1, 1], "wasp": [1, 0], "mole": [0, 1]}[path.parent.name]


@pytest.mark.parametrize(
    ("file", "concepts", "note"),
    [
        ("wrapped_header/t.csv", ["round (0/1)", "rough"], ""),
        ("wrapped_header/t.xlsx", ["round (0/1)", "rough (0/1)"], ""),
        ("wrapped_header/last.xlsx", ["round", "rough (0/1)"], ""),
        ("xlsx_key_sheet/t.xlsx", ["round", "rough"], "Of 2 sheets"),
        ("pandas_index_column/t.csv", ["round"], "only numbers rows"),
        ("gzip/t.csv.gz", ["round"], ""),
        ("letter_codes/t.csv", ["colour"], ""),
    ],
)
def test_a_file_that_is_only_laid_out_differently(file, concepts, note):
    data = plain(file, group="none")
    assert (len(data), [concept.name for concept in data.concepts]) == (20, concepts)
    assert note in said(data) if note else said(data) == ""
    assert concepts != ["colour"] or data.concepts[0].values == ("g", "n", "w", "y")


def test_the_report_repeats_what_the_reader_guessed(tmp_path):
    sweep_here("custom", tmp_path, data=TABLES / "merged_values/case.csv", arms=("cbm",))
    assert report.main([str(tmp_path)]) == 0
    assert (tmp_path / "report/index.html").read_text().count("Spellings were merged") == 1


# The id that the first release gave each table's run, and whether it read the table rightly.
RELEASED_IDS = {
    "feature_scale/millions.csv": ("c3b95efb53f949c2", True),
    "feature_scale/dollars.csv": ("54b3e99b947dd51a", True),
    "constant_ranks_early/t.csv": ("3c18d7291daa00b3", False),
    "merged_values/case.csv": ("020246cda62e1884", True),
    "repeated_set/t.csv": ("d8ddee272ee35c45", False),  # Two of its rows repeat an input.
}


@pytest.mark.parametrize("file", RELEASED_IDS)
def test_only_a_table_that_is_read_differently_gets_new_ids(file, tmp_path):
    study = Study("?", [Arm("a")], {"data.name": "table", "model.name": "cbm", "train.epochs": 1} | AS_PUBLISHED, 1)
    sweep_here(study, tmp_path, data=TABLES / file)
    released, is_read_alike = RELEASED_IDS[file]
    assert (analysis.load(tmp_path).runs.run_id.item() == released) == is_read_alike
