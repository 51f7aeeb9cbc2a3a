"""Hugging Face encoders and the user's own, against transformers' and torch's own way of running them."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image
from torch import nn

import cbmcore
from cbmcore import Predictor, UserError
from cbmcore.models.encoders.backbones import BackboneConfig
from cbmcore.models.encoders.pipeline import Pipeline, check_texts
from cbmcore.training.features import network_inputs

QUICK = {"model.name": "cbm", "train.epochs": 2, "train.precision": "fp32"}
TEXT = QUICK | {"data.name": "table", "data.text": "review"}


def features_of(dataset, **keys):
    return network_inputs(dataset.inputs, Pipeline.of(BackboneConfig(**keys).resolve(dataset.inputs), dataset.inputs))[
        :
    ]


@pytest.fixture(scope="module")
def reviews(generated):
    return generated("reviews") / "reviews.csv"


@pytest.mark.parametrize(
    ("name", "processor"),
    [
        ("dinov2", {}),
        ("vit", {}),
        ("vit", {"size": {"height": 16, "width": 32}}),
        ("vit", {"do_rescale": False, "image_mean": [100, 110, 120], "image_std": [50, 60, 70]}),
    ],
)
def test_image_features_are_those_of_transformers_own_pipeline(name, processor, generated, tmp_path):
    dataset, folder = cbmcore.load("cub", generated("cub")), shutil.copytree(generated(name), tmp_path / name)
    transformers.AutoImageProcessor.from_pretrained(folder, **processor).save_pretrained(folder)
    images = [Image.open(path).convert("RGB") for path in dataset.inputs.paths()]
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")
    resizing = {"interpolate_pos_encoding": True} if name == "vit" else {}
    with torch.no_grad():
        model = transformers.AutoModel.from_pretrained(folder, use_kernels=False)
        expected = model(**pixels, **resizing).last_hidden_state[:, 0]
    assert expected.std(0).mean() > 0.002
    np.testing.assert_allclose(features_of(dataset, name=f"hf:{folder}"), expected, atol=0.1 * expected.std(0).mean())


def test_a_processor_with_steps_that_we_do_not_take_is_refused(generated, tmp_path):
    folder = shutil.copytree(generated("vit"), tmp_path / "vit")
    flipping = transformers.MobileViTImageProcessor(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    flipping.save_pretrained(folder)
    with pytest.raises(UserError, match="steps that cbmsweep doesn't take"):
        features_of(cbmcore.load("cub", generated("cub")), name=str(folder))


def sentence_transformer(bert, folder, pooling):
    """With a prompt that the pooling leaves out, and two modules after it."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    steps = [
        modules.Transformer(str(bert)),
        modules.Pooling(16, pooling, False),
        modules.Dense(16, 6),
        modules.Normalize(),
    ]
    model = SentenceTransformer(modules=steps, prompts={"review": "the food "}, default_prompt_name="review")
    model.save(str(folder), create_model_card=False)
    return model


@pytest.mark.parametrize("pooling", ["mean", "lasttoken"])
def test_text_features_are_those_of_sentence_transformers(pooling, generated, reviews, tmp_path):
    folder = tmp_path / "encoder"
    model = sentence_transformer(generated("bert"), folder, pooling)
    dataset = cbmcore.load("table", reviews, text="review")
    expected = model.encode(list(dataset.inputs.values))
    np.testing.assert_allclose(features_of(dataset, name=str(folder)), expected, atol=1e-5)

    run = cbmcore.train(TEXT | {"backbone.name": str(folder)}, reviews)
    cbmcore.export(run, tmp_path / "model")
    shutil.rmtree(folder)
    seen = run.observe("test")
    encoded = Predictor(tmp_path / "model").encode(dataset.inputs.values[seen.rows[0]])
    np.testing.assert_allclose(encoded.state, seen.state[0], atol=1e-4)


def test_a_plain_text_encoder_gets_the_mean_of_its_tokens_without_padding(generated, reviews):
    dataset, folder = cbmcore.load("table", reviews, text="review"), generated("bert")
    tokeniser = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModel.from_pretrained(folder, use_kernels=False)
    for text, found in zip(dataset.inputs.values[:12], features_of(dataset, name=str(folder)), strict=False):
        states = model(**tokeniser(text, truncation=True, max_length=12, return_tensors="pt")).last_hidden_state[0]
        np.testing.assert_allclose(found, states.mean(0).detach(), atol=1e-5)
    config = BackboneConfig(name=str(folder)).resolve(dataset.inputs)
    assert check_texts(config, dataset.inputs) == ["24 of 240 texts are cut at the encoder's 12 tokens."]


def test_the_cache_and_the_run_id_follow_the_weights_and_not_the_folder(generated, tmp_path):
    dataset, first = cbmcore.load("cub", generated("cub")), generated("dinov2")
    same, other = (shutil.copytree(first, tmp_path / name) for name in ("same", "other"))
    tensors = safetensors.torch.load_file(other / "model.safetensors")
    tensors["layernorm.bias"] += 1
    safetensors.torch.save_file(tensors, other / "model.safetensors", {"format": "pt"})
    identities = [BackboneConfig(name=str(folder)).identity() for folder in (first, same, other)]
    assert identities[0] == identities[1] != identities[2]
    np.testing.assert_allclose(
        features_of(dataset, name=str(other)), features_of(dataset, name=str(first)) + 1, 0, 1e-5
    )


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("name", ["bert", "dinov2"])
def test_an_export_needs_neither_the_encoders_folder_nor_its_code(name, frozen, generated, reviews, tmp_path):
    folder = shutil.copytree(generated(name), tmp_path / name)
    config, data = (TEXT, reviews) if name == "bert" else (QUICK | {"data.name": "cub"}, generated("cub"))
    run = cbmcore.train(config | {"backbone.name": str(folder), "backbone.frozen": frozen}, data)
    if not frozen:
        start, now = safetensors.torch.load_file(folder / "model.safetensors"), run.network.backbone.body.model
        key = next(key for key in start if key.startswith("embeddings.position"))
        assert 0 < (now.state_dict()[key] - start[key]).abs().max() < 0.02
    cbmcore.export(run, tmp_path / "model")
    shutil.rmtree(folder)
    seen = run.observe("test")
    inputs = run.dataset.inputs.take(seen.rows)
    model = Predictor(tmp_path / "model")
    samples = list(inputs.values if name == "bert" else inputs.paths())
    encoded = model.encode_prepared(list(map(model.prepare, samples)), samples)
    np.testing.assert_allclose(np.stack([sample.state for sample in encoded]), seen.state, atol=1e-3)


def test_a_fine_tuned_text_encoder_learns_from_word_order(generated, reviews):
    keys = {"backbone.name": str(generated("bert")), "backbone.frozen": False, "train.epochs": 40, "train.lr": 0.02}
    assert cbmcore.evaluate(cbmcore.train(TEXT | keys | {"train.batch_size": 32}, reviews))["accuracy", 2] > 0.9


def test_an_encoder_that_cannot_be_used_is_named_with_the_fix(generated, reviews, table, tmp_path):
    pickled, remote = (shutil.copytree(generated("bert"), tmp_path / name) for name in ("pickled", "remote"))
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    (remote / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"AutoConfig": "mine.Config", "AutoModel": "mine.Model"}
    (remote / "config.json").write_text(json.dumps({"model_type": "mine", "auto_map": code}))
    for name, message in [
        (pickled, "pickles, which are never loaded"),
        (remote, "a repository's code is never run"),
        (generated("dinov2"), "no encoder of text.*Try hf:sentence-transformers"),
        ("hf:nobody/nothing", "could not be fetched.*Check the name"),
        ("facebook/dinov2-small", "write hf:facebook/dinov2-small"),
        ("resnet18", "can't read text. Choose from"),
    ]:
        with pytest.raises(UserError, match=message):
            cbmcore.train(TEXT | {"backbone.name": str(name)}, reviews)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(UserError, match="no encoder of images"):
        cbmcore.train(QUICK | {"data.name": "cub", "backbone.name": str(generated("bert"))}, generated("cub"))
    with pytest.raises(UserError, match="can't read feature columns"):
        cbmcore.train(QUICK | {"data.name": "table", "backbone.name": str(generated("bert"))}, table)


def small_network():
    return nn.Sequential(nn.Conv2d(3, 5, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def test_an_own_backbone_with_its_checkpoint_is_frozen_and_exports(generated, tmp_path):
    cbmcore.register_backbone("mine", image_size=12, mean=(0, 0, 0), std=(1, 1, 1))(small_network)
    dataset, network = cbmcore.load("cub", generated("cub")), small_network()
    file = tmp_path / "mine.safetensors"
    safetensors.torch.save_file(network.state_dict(), file)
    keys = {"data.name": "cub", "backbone.name": "mine", "backbone.weights": str(file)}
    run = cbmcore.train(QUICK | keys, generated("cub"))
    assert run.network.backbone is None
    assert run.model.problem.features == 5
    pixels = torch.from_numpy(
        run.network.blueprint.preprocessing.decode(Image.open(dataset.inputs.paths()[1]).convert("RGB")).copy()
    )
    expected = network(pixels.permute(2, 0, 1)[None] / 255)[0].detach()
    np.testing.assert_allclose(features_of(dataset, name="mine", weights=str(file))[1], expected, atol=1e-5)
    seen = run.observe("test")
    encoded = Predictor(cbmcore.export(run, tmp_path / "model")).encode(dataset.inputs.paths()[seen.rows[0]])
    np.testing.assert_allclose(encoded.state, seen.state[0], atol=1e-4)

    assert cbmcore.train(QUICK | keys | {"backbone.weights": ""}, generated("cub")).network.backbone is not None
    partial = tmp_path / "partial.safetensors"
    safetensors.torch.save_file({"0.bias": torch.zeros(5)}, partial)
    with pytest.raises(UserError, match=r"lacks 1 of your backbone's weights: 0\.weight"):
        cbmcore.train(QUICK | keys | {"backbone.weights": str(partial)}, generated("cub"))
    cbmcore.register_backbone("unpooled", image_size=12)(lambda: nn.Conv2d(3, 5, 3))
    with pytest.raises(UserError, match=r"not \[2, 5, 10, 10\]. Pool or flatten it"):
        cbmcore.train(QUICK | {"data.name": "cub", "backbone.name": "unpooled"}, generated("cub"))
