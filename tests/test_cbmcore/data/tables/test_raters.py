"""Data that says how people answer: raters, a second labelling, and answer rates."""

from collections import Counter
from itertools import permutations

import numpy as np
import pandas as pd
import pytest

import cbmcore
from cbmcore import UserError
from cbmcore.data.ratings import krippendorff_alpha, vote

from support import blobs

NAN = np.nan
CONCEPTS = [f"{'ab'[j // 4]}::c{j}" for j in range(8)]


def rows_of_raters(samples=120, error=0.2):
    """Three raters label each sample of `blobs`. Each flips a share of its concepts, and r3 mistakes some classes."""
    rng, truth, rows = np.random.default_rng(0), blobs(samples), []
    for rater in ("r1", "r2", "r3"):
        own = truth.assign(rater=rater)
        own[CONCEPTS] ^= rng.random((samples, 8)) < error
        rows.append(own)
    rows[2].loc[::5, "label"] = "class 0"
    return pd.concat(rows, ignore_index=True)


def loaded(folder, frame, description="", **files):
    for name, table in ({"t": frame} | files).items():
        table.to_csv(folder / f"{name}.csv", index=False)
    (folder / "d.yaml").write_text(f"table: t.csv\ntarget: label\n{description}")
    return cbmcore.load("table", folder / "d.yaml")


def test_the_vote_is_the_commonest_answer_and_a_tie_goes_to_the_earlier_rater():
    rng = np.random.default_rng(0)
    answers = np.where(rng.random((300, 4)) < 0.4, NAN, rng.integers(3, size=(300, 4)))
    counted = [Counter(row[~np.isnan(row)]).most_common(1) for row in answers]
    np.testing.assert_equal(vote(answers, False), [top[0][0] if top else NAN for top in counted])


def test_the_vote_on_numbers_is_their_median():
    answers = np.random.default_rng(0).normal(size=(100, 5))
    np.testing.assert_equal(vote(answers, True), np.median(answers, 1))


@pytest.mark.parametrize("is_continuous", [False, True])
def test_alpha_is_one_less_the_observed_over_the_expected_disagreement(is_continuous):
    rng = np.random.default_rng(1)
    answers = (rng.integers(3, size=(40, 1)) + (rng.random((40, 4)) < 0.3)).astype(float)
    answers[rng.random((40, 4)) < 0.3] = NAN
    units = [row[~np.isnan(row)] for row in answers if (~np.isnan(row)).sum() > 1]

    def disagreement(values):
        return sum((a - b) ** 2 if is_continuous else a != b for a, b in permutations(values, 2)) / (len(values) - 1)

    expected = 1 - sum(map(disagreement, units)) / disagreement(np.concatenate(units))
    assert krippendorff_alpha(answers, is_continuous) == pytest.approx(expected)


def test_a_table_with_a_rater_column_gives_one_sample_for_each_input_with_the_raters_vote(tmp_path):
    frame = rows_of_raters()
    dataset = loaded(tmp_path, frame)
    given = frame[CONCEPTS].to_numpy().reshape(3, 120, 8)
    assert [concept.name for concept in dataset.concepts] == CONCEPTS
    np.testing.assert_equal(dataset.concept_values, given.sum(0) >= 2)
    np.testing.assert_equal(dataset.recorded_answers, given.transpose(1, 0, 2))
    np.testing.assert_equal(dataset.labels, np.arange(120) % 8)


def test_a_tie_does_not_depend_on_the_order_of_the_rows(tmp_path):
    frame = rows_of_raters().query("rater != 'r2'")
    turned = pd.concat([frame[120:], frame[:120]])
    np.testing.assert_equal(loaded(tmp_path, turned).concept_values, frame[CONCEPTS][:120])


def test_describe_gives_the_agreement_on_the_target_and_on_each_concept(tmp_path):
    rows_of_raters(600).to_csv(tmp_path / "t.csv", index=False)
    description = cbmcore.describe("table", tmp_path / "t.csv")
    alphas = {row.variable: row.alpha for row in description.agreement}
    assert list(alphas) == ["label", *CONCEPTS]
    assert alphas["a::c0"] == pytest.approx(1 - 2 * 0.2 * 0.8 / 0.5, abs=0.06)
    assert 0.8 < alphas["label"] < 0.95
    assert "Krippendorff's α" in str(description)


def test_a_rater_may_leave_the_class_to_the_others(tmp_path):
    frame = rows_of_raters()
    frame.loc[0, "label"] = None
    assert loaded(tmp_path, frame).labels[0] == 0
    frame.loc[[120, 240], "label"] = None
    with pytest.raises(UserError, match=r"t\.csv: Row 2: no rater gives this sample's label"):
        loaded(tmp_path, frame)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("rater", "R1", r"t\.csv: Row 124: the rater 'R1' has already answered for this sample, in t\.csv: Row 4"),
        ("rater", "", r"t\.csv: Row 124, column 'rater': '' is empty"),
        ("split", "test", r"t\.csv: Row 124 has another split than t\.csv: Row 4"),
    ],
)
def test_rows_of_raters_that_contradict_each_other_are_refused_by_row(column, value, message, tmp_path):
    frame = rows_of_raters().assign(split="train")
    frame.loc[122, column] = value
    with pytest.raises(UserError, match=message):
        loaded(tmp_path, frame)


def test_a_column_may_say_which_rows_are_one_sample(tmp_path):
    frame = rows_of_raters().rename(columns={"rater": "who"}).assign(case=np.tile(np.arange(120), 3))
    frame["feature:0"] += np.random.default_rng(0).normal(size=360)
    assert len(loaded(tmp_path, frame, "rater: {column: who, sample: case}")) == 120


def test_a_second_labelling_with_several_rows_outvotes_the_first_and_one_row_does_not(tmp_path):
    frame = blobs(120).assign(id=range(120))
    flipped = frame[["id", "a::c0"]].assign(**{"a::c0": 1 - frame["a::c0"]})
    second = pd.concat([flipped[:20], flipped[:10]])
    dataset = loaded(tmp_path, frame, "ignore: id\nsecond_labelling: {table: more.csv, key: id}", more=second)
    np.testing.assert_equal(dataset.concept_values[:, 0] != frame["a::c0"].to_numpy(), np.arange(120) < 10)
    assert (~np.isnan(dataset.recorded_answers)).sum() == 30


def test_an_unknown_class_in_a_second_labelling_is_refused(tmp_path):
    frame = blobs(120).assign(id=range(120))
    second = frame[["id", "label", "a::c0"]][:5].replace("class 3", "class 33")
    with pytest.raises(UserError, match=r"'label' has values that the first labelling doesn't know: class 33"):
        loaded(tmp_path, frame, "ignore: id\nsecond_labelling: {table: more.csv, key: id}", more=second)


@pytest.fixture
def rates():
    values = np.random.default_rng(0).random((8, 8)).round(2)
    return pd.DataFrame(values, columns=CONCEPTS).assign(label=[f"class {n}" for n in range(8)])


def test_rates_are_matched_by_name_and_change_no_run_id(rates, tmp_path):
    shuffled = rates.iloc[::-1, ::-1].rename(columns=str.upper)
    dataset = loaded(tmp_path, blobs(120), "answer_rates: rates.csv", rates=shuffled)
    plain = loaded(tmp_path, blobs(120))
    np.testing.assert_allclose(dataset.answer_rates, rates[CONCEPTS])
    assert dataset.fingerprint == plain.fingerprint
    assert dataset.people_key != plain.people_key


def test_rates_follow_the_classes_and_concepts_that_are_used(rates, tmp_path):
    keys = "answer_rates: rates.csv\nwhere: {label: [class 1, class 4, class 6]}\nconcepts: ['b::*']"
    loaded(tmp_path, blobs(240), keys, rates=rates)
    dataset = cbmcore.load("table", tmp_path / "d.yaml", max_classes=2, concepts="b::c5")
    np.testing.assert_allclose(dataset.answer_rates, rates.loc[[1, 4], ["b::c5"]])


def test_percentages_are_read_only_if_the_description_says_so(rates, tmp_path):
    percent = rates.assign(**100 * rates[CONCEPTS])
    with pytest.raises(UserError, match=r"rates\.csv: Row 2, column 'a::c0': '64\.0' is no rate .* unit: percent"):
        loaded(tmp_path, blobs(120), "answer_rates: rates.csv", rates=percent)
    dataset = loaded(tmp_path, blobs(120), "answer_rates: {table: rates.csv, unit: percent}")
    np.testing.assert_allclose(dataset.answer_rates, rates[CONCEPTS], atol=1e-6)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: t.replace("class 2", "class 22"), r"rates\.csv: Row 4, column 'label': 'class 22' is no class"),
        (lambda t: t.replace("class 2", "Class 1"), r"rates\.csv: Row 3, .* has several rows"),
        (lambda t: t[1:], r"rates\.csv has no row for 1 class\(es\): class 0"),
        (lambda t: t.rename(columns={"a::c1": "a::c11"}), r"Unknown concept in the header of rates\.csv: 'a::c11'"),
        (lambda t: t.assign(**{"b::c4": -0.1}), r"rates\.csv: Row 2, column 'b::c4': '-0\.1' is no rate"),
    ],
)
def test_bad_rates_are_refused_by_file_and_row(spoil, message, rates, tmp_path):
    with pytest.raises(UserError, match=message):
        loaded(tmp_path, blobs(120), "answer_rates: rates.csv", rates=spoil(rates))


def test_cubs_rates_are_its_workers(real_data):
    dataset = cbmcore.load("cub", real_data / "cub", votes="koh")
    published = pd.read_csv(real_data / "birds200/answer_rates.csv", index_col=0)
    np.testing.assert_allclose(dataset.answer_rates, published[:50], atol=6e-4)


def test_the_vote_of_cebabs_workers_is_its_published_majority(real_data):
    dataset = cbmcore.load("cebab", real_data / "cebab")
    np.testing.assert_equal(vote(dataset.ratings.target, False), dataset.labels)
    for j, labels in enumerate(dataset.concept_values.T):
        has_majority = ~np.isnan(labels)
        np.testing.assert_equal(vote(dataset.recorded_answers[has_majority, :, j], False), labels[has_majority])
