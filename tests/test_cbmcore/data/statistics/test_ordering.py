import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn.metrics import mutual_info_score

import cbmcore
from analysis.stats.papers import published_ranking
from cbmcore import Dataset, UserError, Variable, Vectors
from cbmcore.built_in import SOURCES
from cbmcore.data.loading import load_annotations
from cbmcore.data.statistics.ceiling import concept_ceiling
from cbmcore.data.statistics.information import discretise, mutual_information
from cbmcore.data.statistics.ordering import rank_concepts


def dataset(values, labels, concepts=None):
    concepts = concepts or [Variable(f"c{j}") for j in range(values.shape[1])]
    target = Variable.numbered("y", labels.max() + 1)
    return Dataset(Vectors(np.zeros((len(labels), 1))), concepts, values, target, labels, np.zeros(len(labels)))


def annotations(name, path, **options):
    return load_annotations(SOURCES[name].parse({"name": name, **options}), path)


@pytest.mark.parametrize("seed", range(4))
def test_mutual_information_of_mixed_and_unknown_values_equals_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(5, size=300)
    values = np.column_stack(
        [labels > 1, (labels + rng.integers(2, size=300)) % 4, labels + rng.normal(size=300), np.ones(300)]
    )
    values[:, 1:3][rng.random((300, 2)) < 0.2] = np.nan
    concepts = [Variable("b"), Variable.numbered("k", 4), Variable("x", "continuous"), Variable("constant")]
    data = dataset(values, labels, concepts)
    relevance, shared = mutual_information(data, np.arange(300))
    codes = [discretise(column, concept)[0] for column, concept in zip(data.concept_values.T, concepts, strict=True)]
    for i, first in enumerate(codes):
        assert relevance[i] == pytest.approx(mutual_info_score(first[first >= 0], labels[first >= 0]), abs=1e-9)
        for j, second in enumerate(codes):
            both = (first >= 0) & (second >= 0)
            assert shared[i, j] == pytest.approx(mutual_info_score(first[both], second[both]), abs=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_mrmr_is_equation_1(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(6, size=200)
    values = (rng.random((6, 9)) < 0.5)[labels] ^ (rng.random((200, 9)) < 0.1)
    chosen, scores = [], []
    while len(chosen) < 9:
        gain = {
            j: mutual_info_score(values[:, j], labels)
            - np.mean([mutual_info_score(values[:, j], values[:, i]) for i in chosen] or 0)
            for j in range(9)
            if j not in chosen
        }
        chosen.append(max(gain, key=gain.get))
        scores.append(gain[chosen[-1]])
    ranking = rank_concepts(dataset(values, labels), "mrmr", 0)
    assert ranking.order.tolist() == chosen
    assert ranking.relevance - ranking.redundancy == pytest.approx(scores)


def test_a_target_among_the_concepts_comes_first_and_the_tie_after_it_goes_to_the_lowest_index():
    """This is what puts 5_o_Clock_Shadow second in the paper's Table 8."""
    values = np.random.default_rng(0).random((5000, 8)) < 0.4
    assert rank_concepts(dataset(values, values[:, 2].astype(int)), "mrmr", 0).order[:2].tolist() == [2, 0]


def test_other_orders(tmp_path):
    labels = np.arange(400) % 4
    data = dataset(np.column_stack([np.zeros(400), labels & 1, labels & 1, labels == 3]), labels)
    assert rank_concepts(data, "relevance", 0).order.tolist() == [1, 2, 3, 0]
    assert rank_concepts(data, "mrmr", 0).order.tolist() == [1, 3, 2, 0]
    assert rank_concepts(data, "weight", 0).order[-1] == 0
    first, again, *others = (tuple(rank_concepts(data, "random", seed).order) for seed in (0, 0, 1, 2, 3))
    assert first == again
    assert len({first, *others}) > 2
    (tmp_path / "order.csv").write_text("Rank;Concept\n2;c0\n1; C3\n\n3;c2\n4;c1\n")
    assert rank_concepts(data, str(tmp_path / "order.csv"), 0).order.tolist() == [3, 0, 2, 1]
    (tmp_path / "short.txt").write_text("c0\nc1\nc1\n")
    with pytest.raises(UserError, match=r"c1 \(2 times\), c2 \(0 times\)"):
        rank_concepts(data, str(tmp_path / "short.txt"), 0)


def test_ceiling_of_binary_digits_doubles_with_each():
    labels = np.arange(800) % 8
    data = dataset(np.stack([labels >> i & 1 for i in range(3)], 1), labels)
    assert concept_ceiling(data, np.arange(3), np.arange(800)).tolist() == [1 / 8, 1 / 4, 1 / 2, 1]


def test_cub_gives_table_7_and_the_known_ceilings(real_data):
    data = annotations("cub", real_data / "cub")
    order = rank_concepts(data, "mrmr", 0).order
    paper = published_ranking("cub").set_index("concept")["rank"]
    assert spearmanr(range(112), [paper[data.concepts[j].name] for j in order]).statistic >= 0.95
    ceiling = concept_ceiling(data, order, data.rows("test"))
    assert ceiling[[8, 16, 32, 64, 112]] == pytest.approx([0.53, 0.86, 0.97, 0.99, 1], abs=0.015)


def test_lad_gives_the_relevances_of_table_9(real_data):
    relevance = rank_concepts(annotations("lad", real_data / "lad"), "mrmr", 0).relevance
    assert np.abs(np.sort(relevance) - np.sort(published_ranking("lad").relevance)).mean() < 0.01


def test_kohs_labels_give_table_7_exactly_and_their_split(real_data):
    ranking, paper = cbmcore.rank("cub", real_data / "cub", split="all", votes="koh"), published_ranking("cub")
    assert ranking.concept.tolist() == paper.concept.tolist()
    assert np.abs(ranking.score.to_numpy() - paper.score.to_numpy()).max() < 1e-4
    assert np.bincount(annotations("cub", real_data / "cub", votes="koh").split).tolist() == [4796, 1198, 5794]


def test_kohs_labels_are_refused_for_other_lists(generated):
    with pytest.raises(UserError, match="needs CUB's own lists of 200 classes"):
        annotations("cub", generated("cub"), votes="koh")
