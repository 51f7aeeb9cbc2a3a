"""A report leads with the most real answers that its data has, and says who answered."""

import re

import pytest

import analysis
from analysis.artefacts.first_screen import curves
from analysis.stats.answer import answer_of
from analysis.stats.sections import sections
from cbmcore import UserError
from cbmcore.swept import planned_dataset
from sweeps import Arm, Study

from support import answered, blobs, sweep_here, with_people

ARMS = [Arm("cbm", {"model.name": "cbm"}), Arm("probe", {"model.name": "probe"})]
STUDY = Study("?", ARMS, {"data.name": "table", "train.epochs": 8, "train.lr": 0.02, "eval.policies": "prefix"}, 3)


def first_screen(folder, data, **options):
    sweep_here(STUDY, folder / "out", data=data, **options)
    results = analysis.load(folder / "out")
    return " ".join(answer_of(sections(results)[0].main).sentences()), results


def stored(results, model, policy, k):
    runs = results.runs.run_id[results.runs["model.name"] == model]
    points = results.interventions.query("policy == @policy and k == @k and head == 'full' and split == 'test'")
    return f"{100 * points[points.run_id.isin(runs)].accuracy.mean():.1f}%"


def test_with_rates_it_leads_with_them_beside_the_control_and_the_perfect_expert(tmp_path):
    text, results = first_screen(tmp_path, with_people(tmp_path, 3000))
    weighed = [stored(results, "cbm", "interview:rates", k) for k in (0, 1, 4)]
    assert (
        "With answers drawn at real people's rates, its accuracy goes from {} to {} with 1, {} with 4".format(*weighed)
        in text
    )
    assert "The gain after 4 is significant." in text
    assert f"to {stored(results, 'probe', 'interview:rates', 4)} with 4. Taken as facts" in text
    assert f"answers give cbm {stored(results, 'cbm', 'confidence:rates', 4)}." in text
    assert f"reads out the labels, gives it {stored(results, 'cbm', 'prefix', 4)} with 4." in text
    experts = analysis.tables(results)["test/questions"].Expert.unique().tolist()
    assert experts == ["People's rates, weighed", "People's rates, taken as facts", "Perfect expert"]


def test_recorded_answers_come_before_rates_and_useless_ones_are_not_called_a_gain(tmp_path):
    frame = blobs(900).assign(id=range(900))
    description = with_people(tmp_path, frame=frame)
    answered(frame, 0.5, 0.5).filter(regex="^id|::").to_csv(tmp_path / "second.csv", index=False)
    description.write_text(f"{description.read_text()}ignore: id\nsecond_labelling: {{table: second.csv, key: id}}")
    text, _ = first_screen(tmp_path, description)
    assert "With single people's recorded answers" in text
    assert re.search("The (gain|loss) after 4 is not significant", text)


def test_with_only_the_labels_it_calls_the_curve_an_upper_bound_and_sets_the_control_beside_it(table, tmp_path):
    text, results = first_screen(tmp_path, table, pinned={"eval.policies": "prefix,interview"})
    assert "A perfect expert made them, so for real people that is an upper bound." in text
    assert "people's" not in text
    assert "interview:rates" not in set(results.interventions.policy)

    before, after = (stored(results, "probe", "counted", k) for k in (0, 4))
    assert f"The control, a linear probe with no concepts, goes from {before} to {after} with 4." in text
    ours, control = (stored(results, model, "interview", 4) for model in ("cbm", "probe"))
    assert f"weighs them. After 4, cbm then has {ours}, and the control {control}." in text
    plot = curves(answer_of(sections(results)[0].main))
    lines = {line.get_label(): line.get_ydata() for line in plot.draw().axes[0].lines}
    assert f"{lines['probe'][4]:.1f}%" == after
    assert "“counted” for probe" in plot.caption


def test_new_rates_train_nothing_and_compute_the_curves_again(tmp_path):
    description = with_people(tmp_path, 600)
    sweep_here(STUDY, tmp_path / "out", data=description, seeds=1)
    before = stored(analysis.load(tmp_path / "out"), "cbm", "interview:rates", 8)
    (tmp_path / "rates.csv").write_text((tmp_path / "rates.csv").read_text().replace("0.25", "0").replace("0.7", "1"))
    planned_dataset.cache_clear()
    schedule = sweep_here(STUDY, tmp_path / "out", data=description, seeds=1)
    assert (len(schedule.trained), len(schedule.evaluated)) == (0, 2)
    assert float(stored(analysis.load(tmp_path / "out"), "cbm", "interview:rates", 8)[:-1]) > float(before[:-1]) + 5


def test_a_policy_that_needs_rates_is_refused_before_training(table, tmp_path):
    with pytest.raises(UserError, match="interview:rates needs the rates"):
        sweep_here(STUDY, tmp_path, data=table, pinned={"eval.policies": "interview:rates"})
