"""What every registered model must do."""

from functools import cache

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cosine
from sklearn import metrics
from sklearn.preprocessing import KernelCenterer

import cbmcore
from cbmcore import Correction, UserError
from cbmcore.built_in import MODELS
from cbmcore.config.registry import is_builtin
from cbmcore.evaluation.catalogue import find_part
from cbmcore.evaluation.evaluator import EvalConfig, Evaluation
from cbmcore.exporting.weights import Weights
from cbmcore.training.config import RunConfig
from cbmcore.training.loop import Trainer, fit
from cbmcore.training.run import Run
from cbmcore.training.tensor_file import read_tensor_file, tensor_file_bytes

from support import blobs, model_config, values_of

CASES = [(name, ()) for name, model in MODELS.entries.items() if is_builtin(model)] + [
    ("cbm", (("train.mode", "sequential"),)),
    ("cbm", (("train.mode", "independent"),)),
    ("cbm", (("model.head_input", "probabilities"), ("train.optimizer", "sgd"), ("train.lr", 0.05))),
    ("cbm", (("model.correction", "percentile"), ("model.top_k", 5), ("train.balance_concepts", True))),
    ("matryoshka", (("model.shared_head", True),)),
    ("matryoshka", (("model.level_sampling", "random"), ("train.optimizer", "sgd"), ("train.lr", 0.05))),
    ("minimal", (("train.mode", "independent"), ("model.head_hidden", 16))),
    ("scbm", (("model.covariance", "global"),)),
    ("sparse", (("model.variant", "l1"),)),
]
each_model = pytest.mark.parametrize(
    ("name", "extra"), CASES, ids=[" ".join([n, *(str(v) for _, v in e)]) for n, e in CASES]
)


def new_run(name, extra, table, seed=0, **changes):
    config = RunConfig.parse(model_config(name, table) | dict(extra) | changes)
    return Run(config, cbmcore.load("table", table), seed)


@cache
def trained(name, extra, table):
    run = new_run(name, extra, table)
    fit(run)
    return run


@each_model
def test_it_learns_and_true_corrections_help(name, extra, table):
    run = trained(name, extra, table)
    figures, top = cbmcore.evaluate(run), run.model.levels[-1]
    assert figures["accuracy", top] > 0.5  # Chance is 0.125.
    if run.model.no_concepts:
        assert ("corrected_accuracy", top) not in figures
    else:
        assert figures["concept_accuracy", top] > 0.8
        assert figures["corrected_accuracy", top] > figures["accuracy", top] + 0.03


@each_model
def test_it_saves_and_loads_and_ignores_the_rest_of_its_batch(name, extra, table):
    run = trained(name, extra, table)
    loaded = Run(run.config, run.dataset, 0, trained=run.network.blueprint)
    loaded.network.load_state_dict(Weights.from_bytes(Weights.of(run).to_bytes(), "weights").network)
    corrected = 0 if run.model.no_concepts else 2
    expected = run.observe("test").output(corrected=corrected)
    assert torch.equal(loaded.observe("test").output(corrected=corrected), expected)
    alone = loaded.observe("test").take(torch.arange(3)).output(corrected=corrected)
    torch.testing.assert_close(alone.softmax(1), expected[:3].softmax(1), atol=5e-3, rtol=0)


@each_model
def test_a_seed_repeats_also_through_a_checkpoint_after_any_epoch(name, extra, table):
    def weights(seed, resume):
        trainer = Trainer(new_run(name, extra, table, seed, **{"train.epochs": 2}))
        while trainer.done < trainer.total:
            epochs = trainer.epochs()
            next(epochs)
            if resume:
                saved = tensor_file_bytes(trainer.state(), {})
                trainer = Trainer(new_run(name, extra, table, seed, **{"train.epochs": 2}))
                trainer.restore(read_tensor_file(saved, "checkpoint")[0])
            else:
                list(epochs)
        return torch.cat([parameter.flatten() for parameter in trainer.run.network.parameters()])

    assert torch.equal(weights(0, False), weights(0, True))
    assert not torch.equal(weights(0, False), weights(1, False))


@each_model
def test_a_curve_equals_correcting_afresh_with_nothing_else_given(name, extra, table):
    """The second side gets the true value only of what is corrected, so a model that peeks at the rest fails."""
    seen = trained(name, extra, table).observe("val", 20)
    truth, width = seen.truth.concepts, seen.model.columns.width
    turn = torch.rand(20, width, generator=torch.Generator().manual_seed(0)).argsort(1)
    with torch.no_grad():
        along = torch.stack(list(seen.model.predict_along(seen.state, truth, turn, width))).softmax(2)
        corrections = [Correction(torch.where(turn < k, truth, 1 - truth), turn < k) for k in range(width + 1)]
        afresh = torch.stack([seen.model.predict(seen.state, correction) for correction in corrections]).softmax(2)
        uncorrected = seen.model.predict(seen.state).softmax(1)
    # SCBM draws the same distribution through another factor, so it differs by Monte Carlo noise.
    tolerance = 0.03 if name == "scbm" else 1e-5
    assert (along - afresh).abs().mean() < tolerance
    assert (afresh[0] - uncorrected).abs().mean() < tolerance
    moved = (along[1:] - along[:-1]).abs().amax((1, 2))
    assert (moved == 0).all() if seen.model.no_concepts else (moved > 0).all()


@pytest.mark.parametrize("name", sorted({name for name, _ in CASES}))
def test_its_metrics_and_curves_are_those_of_its_own_outputs(name, table):
    run = trained(name, (), table)
    settings = EvalConfig(metrics="leakage,calibration,stopping_rule", policies="prefix,random:group,confidence,oracle")
    values = {metric: value for (metric, _), value in values_of(Evaluation(run), settings.parts(), "val").items()}
    seen = run.observe("val")
    labels, truth = run.dataset.labels[seen.rows], run.dataset.concept_values[seen.rows][:, run.order]
    predicted = seen.output().argmax(1)
    assert values["accuracy"] == pytest.approx(metrics.accuracy_score(labels, predicted))
    assert values["macro_f1"] == pytest.approx(metrics.f1_score(labels, predicted, average="macro"))
    z = seen.representation.flatten(1).double().numpy()
    kernels = [KernelCenterer().fit_transform(v @ v.T) for v in (z, truth.astype(float))]
    assert values["cka"] == pytest.approx(1 - cosine(*(kernel.ravel() for kernel in kernels)), abs=1e-6)
    assert 0 <= values["disentanglement"] <= 1
    # The camera is a threshold of an input, which z holds some of and shuffled z none of.
    # On the 88 validation samples its standard error is over 0.1, so it is taken on the test split.
    leakage = {metric: value for (metric, _), value in values_of(Evaluation(run), [find_part("urr")]).items()}
    assert abs(leakage["urr_task_floor"]) < 0.15
    assert leakage["urr_task"] > leakage["urr_task_floor"] - 0.05

    needs_concepts = {"concept_auroc", "correction_auc", "correction_auc@oracle", "rule@0.9_checked"}
    if run.model.no_concepts:
        assert not needs_concepts & values.keys()
        return
    assert values["concept_accuracy"] == pytest.approx(((seen.probabilities > 0.5).numpy() == truth).mean())
    assert values["concept_auroc"] == pytest.approx(metrics.roc_auc_score(truth, seen.probabilities))
    curve = [metrics.accuracy_score(labels, seen.output(corrected=k).argmax(1)) for k in range(9)]
    assert values["correction_auc"] == pytest.approx(np.trapezoid(curve) / 8, abs=0.02 if name == "scbm" else 1e-6)
    assert values["correction_auc@oracle"] >= values["correction_auc@confidence"] > values["accuracy"]
    assert values["lazy_accuracy"] >= values["rule@0.9_accuracy"]
    assert 0 < values["rule@0.9_checked"] <= 8


@each_model
def test_the_head_rate_reaches_its_head_and_no_more(name, extra, table):
    def change(**rates):
        plain = {"train.epochs": 2, "train.weight_decay": 0}
        run = new_run(name, extra, table, **plain | rates)
        before = {parameter: parameter.detach().clone() for parameter in run.model.parameters()}
        fit(run)
        head = set(run.model.head_parameters())
        moved = {parameter: (parameter - start).abs().max().item() > 1e-6 for parameter, start in before.items()}
        return any(moved[p] for p in head), any(moved[p] for p in before.keys() - head)

    assert change(**{"train.lr": 1e-12, "train.head_lr": 0.02}) == (True, False)


@pytest.mark.parametrize("name", ["cbm", "matryoshka", "minimal", "minimal_matryoshka"])
def test_mixed_concepts_unknown_cells_and_a_continuous_target(name, tmp_path):
    rng = np.random.default_rng(0)
    size, kind, flag = rng.normal(50, 10, 500), rng.integers(3, size=500), rng.integers(2, size=500)
    frame = blobs(500)[[]].assign(
        label=size + 8.0 * kind - 9 * flag, size=size, kind=np.array(list("abc"))[kind], flag=flag
    )
    for j, clean in enumerate([size / 10, kind, 2 * flag]):
        frame[f"feature:{j}"] = clean + rng.normal(0, 0.5, 500)
    frame.loc[::9, ["size", "kind"]] = None
    frame.to_csv(tmp_path / "table.csv", index=False)
    config = {
        "data.name": "table",
        "data.continuous": "size",
        "model.name": name,
        "backbone.name": "mlp",
        "train.epochs": 30,
        "train.head_lr": 0.03,
    }
    joint = cbmcore.evaluate(cbmcore.train(config, tmp_path / "table.csv"))
    assert 0.6 < joint["r2", 3] < joint["corrected_r2", 3]
    # A head trained on true concepts can't leak, so it must come near the 0.98 that the unknown cells allow.
    config["train.mode"] = "independent"
    figures = cbmcore.evaluate(cbmcore.train(config, tmp_path / "table.csv"), metrics=["calibration", "cka", "ois"])
    assert 0.6 < figures["r2", 3] < figures["corrected_r2", 3] - 0.1
    assert figures["corrected_r2", 3] > 0.94
    assert figures["rmse", 3] == pytest.approx(frame.label.std() * (1 - figures["r2", 3]) ** 0.5, rel=0.2)
    with pytest.raises(UserError, match=r"cem is defined for binary and categorical concepts only.*size"):
        cbmcore.train(config | {"model.name": "cem", "train.mode": "joint"}, tmp_path / "table.csv")


@pytest.mark.parametrize("name", sorted({name for name, _ in CASES if not MODELS[name].needs_frozen_backbone}))
def test_it_trains_a_backbone_from_its_authors_settings(name):
    values = MODELS[name].authors | {"data.name": "toy_birds", "data.samples": 240, "model.name": name}
    run = Run(
        RunConfig.parse(values | {"train.epochs": 1, "train.head_epochs": 1}), cbmcore.load("toy_birds", samples=240)
    )
    before = next(run.network.backbone.parameters()).clone()
    fit(run)
    assert not torch.equal(before, next(run.network.backbone.parameters()))
