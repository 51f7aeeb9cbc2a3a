"""The two CLIP models, from their export to an explanation."""

import shutil

import numpy as np
import pytest
import torch

import cbmcore
from cbmcore import UserError
from sweeps import Arm, Study

from support import model_config, sweep_here

KEYS = {"data.name": "cub", "backbone.pretrained": False, "backbone.image_size": 32, "train.epochs": 3}
KEEP_ALL = {"model.clip_cutoff": -1, "model.projection_cutoff": -1, "model.projection_steps": 20}


@pytest.mark.parametrize("name", ["label_free", "sparse"])
def test_an_export_predicts_from_an_image_alone_and_names_its_phrases(name, generated, tmp_path):
    phrases = ["a red wing", "a long bill", "water"]
    file = tmp_path / "phrases.txt"
    file.write_text("\n".join(phrases))
    clip = shutil.copytree(generated("clip"), tmp_path / "clip")
    keys = KEYS | {"model.name": name, "model.phrases": str(file), "model.clip": str(clip)}
    run = cbmcore.train(keys | (KEEP_ALL if name == "label_free" else {}), generated("cub"))
    folder, seen = cbmcore.export(run, tmp_path / "model"), run.observe("test")
    shutil.rmtree(clip)
    file.unlink()

    model, images = cbmcore.Predictor(folder), list(run.dataset.inputs.take(seen.rows).paths())
    states = torch.stack([model.encode(image).state for image in images])
    torch.testing.assert_close(states, seen.state, atol=2e-3, rtol=1e-3)
    found = model.explain(next(iter(run.dataset.inputs.take(run.dataset.rows("train")).paths())))
    assert [concept.name for concept in found.prediction.concepts] == phrases
    output = run.observe("train").output()[0] - (0 if run.model.head.bias is None else run.model.head.bias)
    answered = run.dataset.target.values.index(found.prediction.label)
    margin = sum(concept.contribution for concept in found.supporting + found.opposing)
    assert margin == pytest.approx((output[answered] - output.mean()).item(), abs=2e-3)
    assert (found.correction, found.prediction.check_next, model.next_question(images[0])) == ({}, (), None)
    with pytest.raises(UserError, match="takes no corrections"):
        model.predict(images[0], {"water": 1})


def test_cosines_from_a_file_serve_label_free_and_not_sparse(table, tmp_path):
    sweep_here(Study("?", [Arm("a", model_config("label_free", table))], seeds=1), tmp_path / "out", data=table)
    model = cbmcore.Predictor(cbmcore.export(tmp_path / "out", tmp_path / "model"))
    data = cbmcore.load("table", table)
    rows = data.rows("test")
    guesses = [data.target.values.index(model.predict(row).guess) for row in data.inputs.values[rows]]
    assert np.mean(guesses == data.labels[rows]) == pytest.approx(model.description["test_scores"]["accuracy"])
    assert model.concept_names[0] == "phrase 1"
    with pytest.raises(UserError, match="can't score a new image"):
        cbmcore.export(cbmcore.train(model_config("sparse", table), table), tmp_path / "sparse")
