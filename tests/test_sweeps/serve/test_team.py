"""Who gets which sample, and what the server tells and takes."""

import json
import time

import numpy as np
import pandas as pd
import pytest

import analysis
import cbmcore
from sweeps.serve import team

from serving import labelling
from support import blobs, sweep_here


@pytest.fixture
def pile(tmp_path):
    blobs()[:40].filter(like="feature:").to_csv(tmp_path / "new.csv", index=False)
    return tmp_path / "new.csv", tmp_path / "labels.csv"


def test_the_least_sure_come_first_and_each_person_resumes_at_their_own_place(rows_model, pile):
    features = pd.read_csv(pile[0]).to_numpy()
    chances = [rows_model.predict(row).probability or 0 for row in features]
    with labelling(rows_model, *pile, overlap=0) as person:
        first = person("First")
        second = person("second")
        assert [first.row, second.row] == np.argsort(chances, kind="stable")[:2].tolist()
        first.answer("label", "class 1")
        first.move()
        second.answer("label", "class 1")
        second.move()
        second.move("back")
        places = [first.case, second.case]
    with labelling(rows_model, *pile, overlap=0) as person:
        again = person(" FIRST ")
        assert [again.case, person("second").case] == places
        assert again.reply["rater"] == "First"
        assert "Give a name" in person("(table)").reply["error"]


@pytest.mark.parametrize(("overlap", "least", "most"), [(0, 0, 0), (0.5, 12, 28), (1, 40, 40)])
def test_people_at_any_pace_label_everything_once_and_the_overlap_twice(rows_model, pile, overlap, least, most):
    rng = np.random.default_rng(0)
    with labelling(rows_model, *pile, overlap=overlap) as person:
        people = [person(name) for name in "abc"]
        while any(one.case for one in people):
            one = rng.choice([one for one in people if one.case])
            one.answer("label", f"class {rng.integers(2)}")
            one.move()
        progress = one.reply["progress"]
    by_sample = pd.read_csv(pile[1]).groupby("feature:0").label
    assert len(by_sample) == progress["labelled"] == 40
    assert by_sample.size().max() <= 2
    assert least <= (by_sample.size() == 2).sum() == progress["class_pairs"] <= most
    assert ((by_sample.size() == 2) & (by_sample.nunique() == 1)).sum() == progress["same_classes"]


def test_a_sample_that_is_passed_over_or_left_open_goes_to_someone_else(rows_model, pile, monkeypatch):
    with labelling(rows_model, *pile, overlap=0) as person:
        first = person("first")
        passed = first.case
        left_open = first.move()
        assert first.reply["progress"]["skipped"] == 1
        assert first.move("unlabelled") == passed
        first.move()
        assert person("second").case == passed
        assert person("third").case not in (passed, left_open)
        monkeypatch.setattr(team, "HELD_SECONDS", 0.05)
        time.sleep(0.06)
        fourth = person("fourth")
        assert [fourth.case, fourth.move()] == [passed, left_open]


def test_an_answer_that_arrives_twice_counts_once_and_a_bad_one_is_refused(rows_model, pile):
    with labelling(rows_model, *pile) as person:
        one = person("one")
        one.answer("concept:a::c1", "TRUE", token="the first")
        one.answer("concept:a::c1", "no")
        assert one.answer("concept:a::c1", "TRUE", token="the first")["state"]["answers"] == {"concept:a::c1": "no"}
        for column, value, message in (
            ("concept:a::c9", "yes", "Unknown question"),
            ("concept:a::c1", "maybe", "yes or no"),
            ("label", "N/A", "reads 'N/A' as unknown"),
            ("label", "two\nlines", "one line"),
        ):
            assert message in one.answer(column, value)["error"]
        assert one.answer("label", "Class 1")["added_classes"] == []
        assert one.answer("label", "=Wren")["added_classes"] == ["=Wren"]
        assert one.answer("label", "=wren")["state"]["answers"]["label"] == "=Wren"
    assert pd.read_csv(pile[1]).label.tolist() == ["'=Wren"]


def test_a_blind_person_is_sent_no_guess_before_their_own_answer(rows_model, tmp_path):
    blobs()[:10].to_csv(tmp_path / "new.csv", index=False)
    with labelling(rows_model, tmp_path / "new.csv", tmp_path / "labels.csv", is_blind=True) as person:
        one = person("one")
        assert "class " not in json.dumps(one.reply)
        assert one.case["order"] == person("other").case["order"]
        assert (one.reply["state"]["readings"], one.reply["state"]["own"]) == ({}, {})
        state = one.answer("concept:a::c1", "yes")["state"]
        assert (state["guess"], list(state["own"])) == (None, ["concept:a::c1"])
        state = one.answer("label", "class 1")["state"]
        assert len(state["guess"]["likeliest"]) == 5
        assert list(state["readings"]) == ["concept:a::c1"]


def test_two_peoples_table_trains_and_fits_the_trust(rows_run, rows_model, tmp_path):
    truth = blobs(740)[600:].reset_index(drop=True)
    truth.filter(like="feature:").to_csv(tmp_path / "new.csv", index=False)
    labels = tmp_path / "labels.csv"
    with labelling(rows_model, tmp_path / "new.csv", labels, overlap=0.3) as person:
        people = [person("sure"), person("unsure")]
        for _ in range(40):
            for one, words in zip(people, (("no", "yes"), ("probably no", "probably yes")), strict=True):
                row = truth.loc[one.row]
                one.answer("concept:a::c1", words[row["a::c1"]])
                one.answer("concept:a::c2", "yes")
                one.answer("concept:a::c2", None)
                one.answer("concept:b::c7", "yes" if row["b::c7"] else "")
                one.answer("label", row.label)
                one.move()

    saved = cbmcore.load("table", labels)
    rows = truth.set_index(truth["feature:0"].astype("float32")).loc[saved.inputs.values[:, 0]]
    assert [concept.name for concept in saved.concepts] == ["a::c1", "b::c7"]
    assert saved.concept_values[:, 0].tolist() == rows["a::c1"].tolist()
    assert [saved.target.values[label] for label in saved.labels] == rows.label.tolist()
    assert set(np.unique(saved.ratings.concepts[..., 0])[:4]) == {0, 0.25, 0.75, 1}
    sweep_here("custom", tmp_path / "out", data=labels, arms=("evidence",))
    assert set(analysis.load(tmp_path / "out").runs.status) == {"done"}

    fitted = cbmcore.Predictor(cbmcore.export(rows_run, tmp_path / "fitted", answers=labels)).description["answers"]
    assert (fitted["source"], fitted["real_samples"]) == ("recorded", len(saved))


def test_probably_counts_as_three_quarters_of_an_answer(rows_run, rows_model, tmp_path):
    sample = blobs().filter(like="feature:").to_numpy()[3]

    def log_odds(model, answer):
        chances = np.log(list(model.predict(sample, {"a::c1": answer}).probabilities.values()))
        return chances - chances.mean()

    yes = log_odds(rows_model, "yes")
    no = log_odds(rows_model, "no")
    assert np.abs(yes - no).max() > 0.1
    assert log_odds(rows_model, "Probably yes") == pytest.approx(0.75 * yes + 0.25 * no, abs=1e-3)
    as_facts = cbmcore.Predictor(cbmcore.export(rows_run, tmp_path, trust="full"))
    assert log_odds(as_facts, "probably no") == pytest.approx(log_odds(as_facts, "no"))
