"""Bold cells and intervals, in simulations whose truth is known."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from analysis.artefacts.subgroups import mean_square_interval
from analysis.stats.agreement import rank_correlation_interval
from analysis.stats.cells import Cell, Difference, mark_winner, with_bold
from cbmcore.store.uncertainty import Estimate, SampleScores, holm, over_seeds_and_samples

# A sample's difficulty has a part that all models share, one for each model, and one for each run. The last entry is
# the spread of a run's skill. With frozen features the seeds nearly agree.
REGIMES = {
    "identical seeds": (0.8, 0.2, 0.0, 0.0),
    "frozen features": (0.8, 0.19, 0.01, 0.003),
    "fine-tuned": (0.7, 0.15, 0.15, 0.02),
    "erratic seeds": (0.7, 0.15, 0.15, 0.15),
    "two configs of one model": (0.85, 0.0, 0.15, 0.05),
    "the same, less steady": (0.85, 0.0, 0.15, 0.09),
}


def simulate(rng, regime, accuracies, seeds, samples, group_size=1):
    """A cell for each model, whose expected accuracy is the one given."""
    shared, own, noise, spread = REGIMES[regime]
    groups = np.arange(samples) // group_size
    common = np.sqrt(shared) * rng.normal(size=samples)[groups]
    cells = []
    for model, accuracy in enumerate(accuracies):
        difficulty = common + np.sqrt(own) * rng.normal(size=samples)[groups]
        skill = stats.norm.ppf(accuracy) * np.hypot(1, spread) + spread * rng.normal(size=(seeds, 1))
        right = (difficulty + np.sqrt(noise) * rng.normal(size=(seeds, samples)) < skill).astype(float)
        scores = {f"{model}-{seed}": SampleScores(right[seed], groups) for seed in range(seeds)}
        values = {run_id: run.scores.mean() for run_id, run in scores.items()}
        cells.append(
            Cell(values, seed_of=dict(zip(scores, range(seeds), strict=True)), scores_of=scores.get, is_rate=True)
        )
    return cells


def bold_in(columns):
    table = with_bold(pd.DataFrame(dict(enumerate(columns)), dtype=object))
    return [[cell.bold for cell in column] for _, column in table.items()]


@pytest.mark.parametrize("seeds", [2, 3, 10])
@pytest.mark.parametrize("regime", REGIMES)
@pytest.mark.parametrize(("ours", "theirs"), [(0.72, 0.7), (0.995, 0.99), (0.01, 0.005)])
def test_95_percent_intervals_cover_the_truth(ours, theirs, regime, seeds):
    """With 3 seeds or more, and away from 0 and 100%, they mustn't be much wider than that needs."""
    rng, differences, means = np.random.default_rng(seeds), [], []
    for _ in range(500):
        first, second = simulate(rng, regime, [ours, theirs], seeds, 300)
        difference = Difference.paired(first, second)
        differences.append(difference.low < 100 * (ours - theirs) < difference.high)
        means.append(first.ends[0] < 100 * ours < first.ends[1])
    assert min(np.mean(differences), np.mean(means)) >= 0.93
    assert np.mean(means) <= 0.99 or seeds == 2 or ours != 0.72


@pytest.mark.parametrize("samples", [5, 30, 300])
@pytest.mark.parametrize("freedom", [8, 1000])
def test_the_interval_of_a_subgroups_squared_error_covers_the_truth(samples, freedom):
    squares = np.random.default_rng(0).standard_t(freedom, (1500, samples)) ** 2
    ends = np.array([mean_square_interval([SampleScores(row, np.arange(samples))])[1:] for row in squares])
    assert np.mean((ends[:, 0] < freedom / (freedom - 2)) & (freedom / (freedom - 2) < ends[:, 1])) >= 0.93


@pytest.mark.parametrize("points", [4, 8, 20])
@pytest.mark.parametrize("correlation", [0, 0.6, 0.9])
def test_the_interval_of_a_rank_correlation_covers_the_truth(points, correlation):
    pairs = np.random.default_rng(0).multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], (600, points))
    found = stats.pearsonr(*stats.rankdata(pairs, axis=1).transpose(2, 0, 1), axis=1).statistic
    ends, truth = (
        np.array([rank_correlation_interval(rho, points) for rho in found]),
        6 / np.pi * np.arcsin(correlation / 2),
    )
    assert np.mean((ends[:, 0] <= truth) & (truth <= ends[:, 1])) >= 0.93


@pytest.mark.parametrize(("models", "seeds"), [(2, 2), (2, 3), (5, 3), (2, 10)])
@pytest.mark.parametrize("regime", REGIMES)
def test_equal_models_rarely_give_a_table_a_bold_cell(regime, models, seeds):
    rng, winners, differences = np.random.default_rng(models), [], []
    for _ in range(300):
        columns = [simulate(rng, regime, [0.7] * models, seeds, 300) for _ in range(3)]
        winners.append(np.any(bold_in([mark_winner(column) for column in columns])))
        differences.append(
            np.any(bold_in([[Difference.paired(c, column[0]) for c in column[1:]] for column in columns]))
        )
    assert np.mean(winners) <= 0.06
    assert np.mean(differences) <= 0.06


@pytest.mark.parametrize("regime", ["identical seeds", "frozen features"])
def test_a_real_lead_of_3_points_on_5000_samples_is_found(regime):
    rng = np.random.default_rng(0)
    found = [bold_in([mark_winner(simulate(rng, regime, [0.7, 0.73, 0.7], 3, 5000))])[0] for _ in range(100)]
    assert found.count([False, True, False]) >= 95


def test_samples_of_one_subject_count_as_one_draw():
    rng, by_group, by_sample = np.random.default_rng(0), [], []
    for _ in range(600):
        (cell,) = simulate(rng, "frozen features", [0.7], 3, 600, group_size=10)
        runs = list(map(cell.scores_of, cell.values))
        for covered, groups in ((by_group, runs[0].groups), (by_sample, np.arange(600))):
            estimate = over_seeds_and_samples([SampleScores(run.scores, groups) for run in runs])
            covered.append(abs(estimate.mean - 0.7) < estimate.half_width)
    assert 0.93 <= np.mean(by_group) <= 0.98
    assert np.mean(by_sample) < 0.6


def test_the_closed_form_is_what_resampling_seeds_and_samples_gives():
    rng = np.random.default_rng(0)
    (cell,) = simulate(rng, "erratic seeds", [0.7], 40, 200)
    runs = list(map(cell.scores_of, cell.values))
    right = np.stack([run.scores for run in runs])
    resampled = [right[rng.integers(40, size=40)][:, rng.integers(200, size=200)].mean() for _ in range(4000)]
    assert over_seeds_and_samples(runs).half_width == pytest.approx(1.96 * np.std(resampled), rel=0.05)


def test_folds_have_the_interval_of_all_their_samples():
    right = (np.random.default_rng(1).random(1000) < 0.7).astype(float)
    folds = [SampleScores(right[rows], rows) for rows in np.arange(1000).reshape(5, -1)]
    estimate = over_seeds_and_samples(folds)
    assert np.sqrt(estimate.sample_variance) == pytest.approx(stats.sem(right), rel=0.01)


def test_a_lead_without_seed_variance_or_without_scores_is_not_bold():
    def cells(lead, **more):
        right = [np.arange(1000) < count for count in (700 + lead, 700)]
        scores = [SampleScores(own.astype(float), np.arange(1000)) for own in right]
        return [
            Cell(
                dict.fromkeys(ids, own.scores.mean()),
                seed_of=dict(zip(ids, range(3), strict=True)),
                **{"scores_of": lambda _, own=own: own} | more,
            )
            for ids, own in zip(("abc", "def"), scores, strict=True)
        ]

    assert bold_in([mark_winner(cells(4))]) == [[False, False]]
    assert bold_in([mark_winner(cells(30))]) == [[True, False]]
    assert bold_in([mark_winner(cells(30), higher_is_better=False)]) == [[False, True]]
    unscored = cells(30, scores_of=lambda _: None)
    assert bold_in([mark_winner(unscored)]) == [[False, False]]
    assert str(Difference.paired(*unscored)) == "+3.0 [+3.0, +3.0]* (3)"


def test_without_sampling_error_the_generalised_p_value_is_students():
    for seeds, lead in ((3, 5.0), (3, 30.0), (10, 4.0)):
        estimate = Estimate(lead, seeds, spread=1.0, groups=10**6)
        assert estimate.p_value == pytest.approx(2 * stats.t.sf(lead, seeds - 1), rel=0.01)
    assert Estimate(2.0, 3, spread=1.0, groups=10**6).p_value == 1  # Its interval holds 0.


def test_holm():
    assert holm([0.04, 0.01, 0.02]) == [True] * 3
    assert holm([0.04, 0.01, 0.03]) == [False, True, False]


def test_an_interval_shows_which_side_of_zero_it_ends_on():
    ids = ("a", "b") * 3
    assert str(Difference(-0.12, -0.21, -0.031, ids, 0.01)) == "-0.1 [-0.2, -0.03] (3)"
    assert str(Difference(2.6, -0.004, 5.3, ids, 0.06)) == "+2.6 [-0.004, +5.3] (3)"
    assert str(Difference(-1e-12, -1e-12, 0, ids, 1)) == "+0.0 [+0.0, +0.0] (3)"


def test_one_seed_has_no_spread_and_wins_nothing():
    cells = simulate(np.random.default_rng(0), "frozen features", [0.9, 0.1], 1, 100)
    assert bold_in([mark_winner(cells)]) == [[False, False]]
    assert "±" not in str(cells[0])
