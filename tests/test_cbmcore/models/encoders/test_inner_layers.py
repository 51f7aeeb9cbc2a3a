"""`backbone.layers`, against timm's and transformers' own intermediate outputs."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import analysis
import cbmcore
from cbmcore import Predictor, UserError
from cbmcore.models.encoders.backbones import BackboneConfig
from cbmcore.models.encoders.pipeline import Pipeline
from cbmcore.training import features
from cbmcore.training.config import RunConfig
from cbmcore.training.run import prepare_caches

from support import photo_table, sweep_here

RANDOM = {"pretrained": False, "image_size": 32}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return photo_table(tmp_path_factory.mktemp("photos"))


def built(inputs, **keys):
    return Pipeline.of(BackboneConfig(**keys).resolve(inputs), inputs).build().eval()


def token_and_mean(tokens):
    tokens = F.layer_norm(tokens, tokens.shape[-1:])
    return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)


@pytest.mark.parametrize("name", ["test_vit", "resnet10t", "test_convnext", "test_efficientnet", "test_mambaout"])
@torch.no_grad()
def test_timm_layers_are_its_intermediates(name, photos):
    inputs = cbmcore.load("table", photos).inputs
    backbone = built(inputs, name=name, layers="output, 3-2", **RANDOM)
    images = torch.randn(3, 3, 32, 32)
    if name == "test_vit":
        found = backbone.body.forward_intermediates(images, [1, 2], return_prefix_tokens=True, output_fmt="NLC")[1]
        expected = [token_and_mean(torch.cat([prefix, patches], 1)) for patches, prefix in found]
    else:
        expected = [stage.mean((2, 3)) for stage in backbone.body.forward_intermediates(images, [1, 2])[1]]
    torch.testing.assert_close(backbone(images)[0], torch.cat([*expected, backbone.body(images)], 1))


@pytest.mark.parametrize("name", ["dinov2", "vit", "bert"])
@torch.no_grad()
def test_hugging_face_layers_are_its_hidden_states(name, generated, photos):
    model = transformers.AutoModel.from_pretrained(generated(name), use_kernels=False)
    if name == "bert":
        inputs = cbmcore.Texts(np.array(["a text"], object))
        batch = torch.tensor([[2, 7, 8, 3, -1, -1]], dtype=torch.int32)
        hidden = model(batch[:, :4].long(), output_hidden_states=True).hidden_states
    else:
        inputs = cbmcore.load("table", photos).inputs
        batch = torch.randn(2, 3, *[model.config.image_size] * 2)
        hidden = model(batch, output_hidden_states=True, tie_last_hidden_states=False).hidden_states
    found = built(inputs, name=f"hf:{generated(name)}", layers="1")(batch)[0]
    torch.testing.assert_close(found, token_and_mean(hidden[1]), atol=1e-4, rtol=1e-4)


def test_the_pass_stops_at_the_deepest_layer(photos):
    backbone = built(cbmcore.load("table", photos).inputs, name="test_vit", layers="2,3", **RANDOM)
    called = []
    for number, block in enumerate(backbone.body.blocks, 1):
        block.register_forward_pre_hook(lambda *_, number=number: called.append(number))
    backbone(torch.zeros(1, 3, 32, 32))
    assert called == [1, 2, 3]


def config_of(**keys):
    backbone = {f"backbone.{key}": value for key, value in (RANDOM | {"name": "test_vit"} | keys).items()}
    return {"data.name": "table", "model.name": "cbm", "train.epochs": 1} | backbone


def test_one_pass_fills_the_cache_for_every_choice_of_layers(photos, tmp_path, monkeypatch):
    dataset = cbmcore.load("table", photos)
    configs = [RunConfig.parse(config_of(layers=layers)).resolve(dataset) for layers in ("output", "2", "quarters")]
    assert configs[2].backbone.layers == "2,3,5,6"

    def features_of(config):
        return features.network_inputs(dataset.inputs, Pipeline.of(config.backbone, dataset.inputs))[:]

    one_by_one = []
    for number, config in enumerate(configs):
        monkeypatch.setenv("CBMSWEEP_CACHE", str(tmp_path / str(number)))
        one_by_one.append(features_of(config))

    monkeypatch.setenv("CBMSWEEP_CACHE", str(tmp_path / "together"))
    encoded = []
    compute = features.Extraction._computed
    monkeypatch.setattr(
        features.Extraction, "_computed", lambda self, rows: encoded.extend(rows) or compute(self, rows)
    )
    prepare_caches([(config, dataset) for config in configs])
    for config, expected in zip(configs, one_by_one, strict=True):
        np.testing.assert_allclose(features_of(config), expected, atol=1e-5)
    assert sorted(encoded) == list(range(len(dataset)))


@pytest.mark.parametrize("is_frozen", [True, False])
def test_an_export_reads_the_layers_that_it_was_trained_on(photos, tmp_path, is_frozen):
    run = cbmcore.train(config_of(layers="1,3", frozen=is_frozen), photos)
    assert run.model.problem.features == 2 * 2 * 64
    model = Predictor(cbmcore.export(run, tmp_path, onnx=is_frozen))
    seen = run.observe("test")
    state = model.encode(run.dataset.inputs.paths()[seen.rows[0]]).state
    torch.testing.assert_close(state, seen.state[0], atol=1e-3, rtol=1e-3)


def test_a_layer_that_the_encoder_lacks_is_refused_with_those_it_has(photos, table):
    for layers in ("0", "7", "3,last"):
        with pytest.raises(UserError, match=r"has no layer .*It has 1 to 6, and `output`"):
            cbmcore.train(config_of(layers=layers), photos)
    features_only = cbmcore.load("table", table).inputs
    with pytest.raises(UserError, match="identity has only `output`"):
        BackboneConfig(layers="3").resolve(features_only)
    assert BackboneConfig(layers="quarters").resolve(features_only) == BackboneConfig().resolve(features_only)


def test_custom_tries_both_choices_of_layers_with_the_same_other_keys(photos, tmp_path):
    pinned = {key: value for key, value in config_of().items() if key.startswith("backbone.")}
    sweep_here("custom", tmp_path, data=photos, arms=("cbm",), pinned=pinned, samples=2)
    trials = analysis.load(tmp_path).runs.query("role == 'search'").sort_values("trial")
    assert trials["backbone.layers"].tolist() == ["output", "2,3,5,6"]
    assert len(trials[["train.lr", "model.dropout", "model.concept_weight"]].drop_duplicates()) == 1
