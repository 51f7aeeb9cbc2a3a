import json
import shutil

import pytest
import safetensors.torch
import torch

import cbmcore
from cbmcore import Predictor, UserError

from support import model_config


def exported(run, folder, budget):
    return Predictor(cbmcore.export(run, folder, budget, trust="full"))


@pytest.mark.parametrize(
    ("name", "extra", "budget"),
    [
        ("matryoshka", {}, 4),
        ("matryoshka", {"model.shared_head": True}, 3),
        ("minimal_matryoshka", {"model.head_hidden": 9}, 2),
    ]
    + [(name, {}, 8) for name in ("cbm", "hard", "cem", "ecbm", "arcbm", "scbm")],
)
def test_an_export_predicts_what_the_runs_head_did(name, extra, budget, table, tmp_path):
    run = cbmcore.train(model_config(name, table) | {"train.epochs": 4} | extra, table)
    model, seen = exported(run, tmp_path, budget), run.observe("test", 10)
    vectors = run.dataset.inputs.values[seen.rows]
    temperature = model.description["calibration"]["temperatures"][str(budget)]
    offsets = torch.tensor(model.description["calibration"]["offsets"][str(budget)])
    chances, labels = (seen.output(budget) / temperature + offsets).softmax(1), seen.output(budget).argmax(1)
    predictions = [prediction for _, prediction in model.predict_many(vectors)]
    assert [p.guess for p in predictions] == [run.dataset.target.values[i] for i in labels]
    assert [p.probabilities[p.guess] for p in predictions] == pytest.approx(
        chances[range(10), labels].tolist(), abs=1e-4
    )
    truth = dict(zip(model.concept_names, seen.truth.concepts[0].tolist(), strict=False))
    corrected = model.predict(vectors[0], truth)
    expected = (seen.output(budget, budget) / temperature + offsets).softmax(1)[0]
    assert list(corrected.probabilities.values()) == pytest.approx(expected.tolist(), abs=1e-4)
    assert corrected.check_next == ()
    if budget < 8:
        tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
        assert tensors["network.model.encoder.1.weight"].shape == (budget, 12)
        assert not any(".at.8." in key for key in tensors)


def test_contributions_add_up_and_the_rule_asks_for_the_next_prefix(table, tmp_path):
    run = cbmcore.train(model_config("matryoshka", table) | {"model.shared_head": True}, table)
    model, seen = exported(run, tmp_path, 8), run.observe("test")
    predictions = [p for _, p in model.predict_many(run.dataset.inputs.values[seen.rows])]
    logits = seen.output()
    assert [sum(c.contribution for c in p.concepts) for p in predictions] == pytest.approx(
        (logits.amax(1) - logits.mean(1)).tolist(), abs=1e-3
    )
    threshold = model.description["stopping_rule"]["stages"][0]["threshold"]
    assert set(
        zip((logits.softmax(1).amax(1) >= threshold).tolist(), [p.check_next for p in predictions], strict=True)
    ) == {
        (True, ()),
        (False, model.concept_names[:2]),
    }
    vector = run.dataset.inputs.values[0]
    assert model.predict(vector, dict.fromkeys(model.concept_names[:2], "yes")).level == 2
    assert model.predict(vector, {model.concept_names[5]: True}).level == 8
    with pytest.raises(UserError, match="takes yes or no"):
        model.predict(vector, {model.concept_names[0]: "2"})


@pytest.mark.parametrize("frozen", [True, False])
def test_images_and_a_bad_one_among_them(frozen, generated, tmp_path):
    config = {
        "data.name": "cub",
        "model.name": "matryoshka",
        "train.epochs": 2,
        "train.precision": "fp32",
        "backbone.name": "resnet10t",
    }
    run = cbmcore.train(
        config | {"backbone.pretrained": False, "backbone.image_size": 32, "backbone.frozen": frozen}, generated("cub")
    )
    model, seen = exported(run, tmp_path / "model", 16), run.observe("test")
    (tmp_path / "bad.jpg").write_text("no image")
    results = [
        result for _, result in model.predict_many([tmp_path / "bad.jpg", *run.dataset.inputs.take(seen.rows).paths()])
    ]
    assert isinstance(results[0], UserError)
    found = torch.tensor([list(result.probabilities.values()) for result in results[1:]])
    torch.testing.assert_close(found, model.deployed.decision(seen.output(16)).probabilities, atol=1e-4, rtol=0)
    with pytest.raises(UserError, match=r"no head for a budget of 20. It has: 8, 16, 32, 64, 112"):
        exported(run, tmp_path / "other", 20)
    shutil.copytree(tmp_path / "model", tmp_path / "newer")
    (tmp_path / "newer/model.json").write_text(json.dumps(model.description | {"format_version": 99}))
    with pytest.raises(UserError, match="newer cbmsweep"):
        Predictor(tmp_path / "newer")
