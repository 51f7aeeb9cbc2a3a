"""An export's doubt, its calibration, its explanations, its scores on outside data, and its ONNX file."""

import os
import re
import shutil
import stat

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import safetensors.torch
import torch
from scipy.special import expit
from sklearn import metrics

import cbmcore
from cbmcore import Predictor, UserError

from support import SAMPLES, blobs, invoke, json_rows, model_config, noise, screening

KEYS = {"data.name": "table", "model.name": "cbm", "train.lr": 0.03, "train.epochs": 30}


def exported(frame, folder, **keys):
    frame.to_csv(folder / "train.csv", index=False)
    return cbmcore.export(cbmcore.train(KEYS | keys, folder / "train.csv"), folder / "model")


def features(frame):
    return frame.filter(like="feature:").to_numpy()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return exported(
        screening(3000), tmp_path_factory.mktemp("use"), **{"data.ignore": "site", "train.balance_classes": True}
    )


def test_an_unfamiliar_input_gets_no_class(folder, tmp_path):
    model, new = Predictor(folder), screening(1000, seed=1)
    assert np.mean([prediction.unfamiliar for _, prediction in model.predict_many(features(new))]) < 0.03
    strange = new[:50].assign(**{"feature:0": 9, "feature:1": -9})
    assert {(p.label, p.probability, p.unfamiliar) for _, p in model.predict_many(features(strange))} == {
        (None, None, True)
    }
    strange.to_csv(tmp_path / "new.csv", index=False)
    invoke("predict", folder, tmp_path / "new.csv", "--out", tmp_path / "said.csv")
    assert set(pd.read_csv(tmp_path / "said.csv").predicted) == {"unfamiliar"}
    assert "%" not in invoke("predict", folder, tmp_path / "new.csv")
    assert (
        max(
            len(tensor)
            for name, tensor in safetensors.torch.load_file(folder / "model.safetensors").items()
            if tensor.ndim > 1
        )
        <= 4
    )


def test_the_distance_is_mahalanobis():
    from cbmcore.exporting.familiarity import Familiarity

    rng = np.random.default_rng(0)
    train, new = torch.tensor(rng.normal(size=(2, 500, 6)) @ rng.normal(size=(6, 6)), dtype=torch.float)
    centred, precision = (new - train.mean(0)).numpy(), np.linalg.inv(np.cov(train.T, bias=True))
    one_class = torch.zeros(500, dtype=torch.long)
    np.testing.assert_allclose(
        Familiarity.fit(train, one_class, new, one_class).distance(new),
        (centred @ precision * centred).sum(1),
        rtol=0.01,
    )


def test_probabilities_are_calibrated_although_training_weighted_the_classes(tmp_path):
    def drawn(rows, seed):
        frame = noise(rows, seed, features=2)
        chances = expit(2 * frame["feature:0"] - 3)
        return frame.assign(label=np.where(np.random.default_rng(9).random(rows) < chances, "ill", "well")), chances

    model = Predictor(
        exported(drawn(4000, 0)[0], tmp_path, **{"train.balance_classes": True, "model.concept_weight": 0.01})
    )
    new, truth = drawn(500, 1)
    said = [prediction.probabilities["ill"] for _, prediction in model.predict_many(features(new))]
    assert np.abs(said - truth).mean() < 0.03


@pytest.mark.parametrize("name", ["cbm", "evidence"])
def test_an_explanation_gives_the_correction_that_matters_most(name, table, tmp_path):
    model = Predictor(cbmcore.export(cbmcore.train(model_config(name, table), table), tmp_path / "model"))
    for sample in features(blobs())[:5]:
        found = model.explain(sample)
        tried = [{concept.name: not concept.value} for concept in found.prediction.concepts]
        left = [model.predict(sample, correction).probabilities[found.prediction.guess] for correction in tried]
        assert found.then.probabilities[found.prediction.guess] == pytest.approx(min(left), abs=0.02)
        assert min(c.contribution for c in found.supporting) > 0 > max([-1, *(c.contribution for c in found.opposing)])
    one = tmp_path / "one.csv"
    blobs()[:1].to_csv(one, index=False)
    assert re.search(
        r"(?s)For: .*Against: .*would change most: [ab]::c", invoke("predict", tmp_path / "model", one, "--explain")
    )
    chances = json_rows("predict", tmp_path / "model", one, "--probabilities")[0]["probabilities"]
    assert len(chances) == 8
    assert sum(chances.values()) == pytest.approx(1)
    with pytest.raises(UserError, match="takes one input"):
        invoke("predict", tmp_path / "model", table, "--explain")


def test_outside_scores_leave_out_trained_rows_and_need_no_concept_columns(folder, tmp_path):
    model, new = Predictor(folder), screening(600, seed=1)
    trained = screening(3000).iloc[cbmcore.load("table", folder.parent / "train.csv", ignore="site").rows("train")[:25]]
    mixed = pd.concat([new, trained]).assign(label=lambda frame: frame.label.str.upper(), remark=lambda f: f"n{f.size}")
    mixed.iloc[:, ::-1].to_csv(tmp_path / "all.csv", index=False)
    mixed.drop(columns=["veil", "streaks", "coin"]).to_csv(tmp_path / "bare.csv", index=False)
    said = [prediction for _, prediction in model.predict_many(features(new))]
    ill, flagged = new.label != "benign", [prediction.label == "<b>melanoma" for prediction in said]
    expected = {
        "Sensitivity": metrics.recall_score(ill, flagged),
        "Positive predictive value": metrics.precision_score(ill, flagged),
        "AUROC": metrics.roc_auc_score(ill, [-prediction.probabilities["benign"] for prediction in said]),
    }
    for file in ("all.csv", "bare.csv"):
        printed = invoke("score", folder, tmp_path / file)
        assert "25 of 625 rows were in its training or validation data" in printed
        for title, value in expected.items():
            assert re.search(rf"{title} +{100 * value:.1f}% \([\d.]+–[\d.]+\) +\d", printed)
        assert ("The table's answers" in printed) == (file == "all.csv")
    new.assign(label=["benign", "naevus"] * 300).to_csv(tmp_path / "odd.csv", index=False)
    printed = invoke("score", folder, tmp_path / "odd.csv")
    assert "300 of 600 rows are of classes that the model lacks, and are left out: naevus (300)" in printed


def test_an_export_has_a_card_and_others_can_read_it_elsewhere(table, tmp_path):
    before = os.umask(0o022)
    try:
        folder = exported(screening(), tmp_path, **{"data.ignore": "site", "train.epochs": 1})
    finally:
        os.umask(before)
    assert all(path.stat().st_mode & stat.S_IROTH for path in (folder, *folder.iterdir()))
    card = (folder / "MODEL_CARD.md").read_text()
    assert all(part in card for part in ("## Data", "| Sensitivity |", "## Decision rule", "## Limits", "Predictor("))
    assert r"\<b\>melanoma" in card
    assert "<b>" not in card
    (tmp_path / "train.csv").unlink()
    assert Predictor(shutil.move(folder, tmp_path / "moved")).predict([0, 0, 0, 0]).label


def test_an_earlier_export_predicts_and_says_why_it_cannot_be_scored(tmp_path):
    model = Predictor(SAMPLES / "v2/export")
    assert model.next_question(SAMPLES / "v1/bird.png") in (None, model.concept_names[0])
    pd.DataFrame({"image": [SAMPLES / "v1/bird.png"] * 2, "label": model.description["target"]["values"][:2]}).to_csv(
        tmp_path / "t.csv", index=False
    )
    with pytest.raises(UserError, match="doesn't know which rows it was trained on"):
        invoke("score", SAMPLES / "v2/export", tmp_path / "t.csv", "--set", "data.target=label")


def test_onnx_gives_what_predict_gives_with_corrections(generated, tmp_path):
    keys = {"data.name": "cub", "model.name": "evidence", "train.epochs": 2, "model.encoder_hidden": 0}
    run = cbmcore.train(keys | {"backbone.name": "small_cnn", "backbone.image_size": 16}, generated("cub"))
    model = Predictor(cbmcore.export(run, tmp_path, onnx=True))
    paths, corrections = run.dataset.inputs.paths()[:7], np.full((7, 112), np.nan, np.float32)
    corrections[:, 5] = 1
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    concepts, classes, answer = session.run(
        None, {"input": np.stack(list(map(model.prepare, paths))), "corrections": corrections}
    )
    said = [prediction for _, prediction in model.predict_many(paths, {model.concept_names[5]: True})]
    np.testing.assert_allclose(classes, [list(prediction.probabilities.values()) for prediction in said], atol=1e-4)
    assert (concepts > 0.5).tolist() == [[concept.value for concept in prediction.concepts] for prediction in said]
    assert [run.dataset.target.values[i] if i >= 0 else None for i in answer] == [p.label for p in said]
    assert os.fsencode(os.path.dirname(cbmcore.__file__)) not in (tmp_path / "model.onnx").read_bytes()
    cbmcore.export(run, tmp_path)
    assert not (tmp_path / "model.onnx").exists()


def test_a_model_that_onnx_cannot_express_is_refused_and_nothing_is_written(table, tmp_path):
    run = cbmcore.train(model_config("ecbm", table) | {"train.epochs": 1}, table)
    with pytest.raises(UserError, match="ecbm can't be exported to ONNX: it predicts by gradient descent"):
        cbmcore.export(run, tmp_path / "model", onnx=True)
    assert not (tmp_path / "model").exists()
