"""Every backbone that a shipped study names, with its published weights, against its own library."""

import re

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import cbmcore
from cbmcore import ImageFiles, Texts
from cbmcore.data.clip import similarities
from cbmcore.models.encoders.backbones import BackboneConfig
from cbmcore.models.encoders.pipeline import Pipeline
from cbmcore.training.features import network_inputs

from support import ROOT

pytestmark = pytest.mark.usefixtures("hub")
STUDIES = "".join(file.read_text() for file in sorted(ROOT.glob("sweeps/*.py")))
TIMM_NAMES = sorted(set(re.findall(r'"(\w+\.\w+)"', STUDIES)) & set(timm.list_pretrained()))
TIMM_CLIP = "vit_base_patch32_clip_quickgelu_224.openai"
DINO, MINILM = "facebook/dinov2-small", "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    from sklearn.datasets import load_sample_images

    folder = tmp_path_factory.mktemp("photos")
    for number, pixels in enumerate(load_sample_images().images):
        Image.fromarray(pixels[:420, :630]).save(folder / f"{number}.png")
    return ImageFiles(folder, np.array(["0.png", "1.png"]))


def features_of(name, inputs):
    return network_inputs(inputs, Pipeline.of(BackboneConfig(name=name).resolve(inputs), inputs))[:]


def test_the_list_of_backbones_is_complete():
    assert len(TIMM_NAMES) == 6
    assert set(re.findall(r'"hf:([^"]+)"', STUDIES)) == {DINO, MINILM}


@pytest.mark.parametrize("name", [name for name in TIMM_NAMES if name != TIMM_CLIP])
def test_timm_features(name, photos):
    model = timm.create_model(name, pretrained=True).eval()
    photos = photos.take([0])
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pixels = torch.stack([transform(Image.open(path)) for path in photos.paths()])
    with torch.no_grad():
        expected = model.forward_head(model.forward_features(pixels), pre_logits=True)
    np.testing.assert_allclose(features_of(name, photos), expected, atol=1e-3)


def test_inception_is_fine_tuned_from_its_published_weights_with_an_auxiliary_output(generated):
    data = {"data.name": "cub", "data.max_classes": 2, "data.max_per_class": 1, "model.name": "cbm"}
    backbone = {"backbone.name": "inception_v3.tv_in1k", "backbone.frozen": False, "backbone.aux_weight": 0.4}
    training = {"train.epochs": 1, "train.precision": "fp32", "train.weight_decay": 0, "train.backbone_lr": 1e-5}
    run = cbmcore.train(data | backbone | training, generated("cub"))
    body, published = run.network.backbone.body, timm.create_model("inception_v3.tv_in1k", pretrained=True)
    assert 0 < (body.Mixed_6e.branch1x1.conv.weight - published.Mixed_6e.branch1x1.conv.weight).abs().max() < 2e-5
    assert body.AuxLogits.conv0.bn.bias.abs().max() > 0


def test_dinov2_features(photos):
    import transformers

    pixels = transformers.AutoImageProcessor.from_pretrained(DINO)(
        list(map(Image.open, photos.paths())), return_tensors="pt"
    )
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(DINO, use_kernels=False)(**pixels).pooler_output
    assert np.linalg.norm(features_of(f"hf:{DINO}", photos) - expected.numpy()) < 0.01 * expected.norm()


def test_minilm_features():
    from sentence_transformers import SentenceTransformer

    texts = ["The soup was cold.", "Lovely staff, and a long and noisy wait. " * 40]
    expected = SentenceTransformer(MINILM).encode(texts)
    np.testing.assert_allclose(features_of(f"hf:{MINILM}", Texts(np.array(texts, object))), expected, atol=1e-5)


def test_openais_clip_has_quick_gelu_under_either_name(photos):
    phrases = ["a temple", "a flower"]
    cosines = similarities(photos, phrases, "ViT-B-32-quickgelu/openai")
    assert cosines.argmax(1).tolist() == [0, 1]
    np.testing.assert_allclose(similarities(photos, phrases, "ViT-B-32/openai"), cosines, atol=1e-6)


def test_timms_clip_is_open_clips_image_tower_before_its_projection(photos):
    import open_clip

    model, preprocess = open_clip.create_model_from_pretrained("ViT-B-32-quickgelu", "openai")
    model.visual.proj = None
    inputs = torch.stack([preprocess(Image.open(path)) for path in photos.paths()])
    found = Pipeline.of(BackboneConfig(name=TIMM_CLIP).resolve(photos), photos).build().eval()(inputs)[0]
    torch.testing.assert_close(found, model.eval().visual(inputs), atol=1e-3, rtol=0)
