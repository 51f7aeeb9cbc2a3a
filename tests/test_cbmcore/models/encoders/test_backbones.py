import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image

import cbmcore
from cbmcore import ImageFiles, UserError
from cbmcore.config.train import TrainConfig
from cbmcore.models.encoders.backbones import Backbone, BackboneConfig
from cbmcore.models.encoders.pipeline import Pipeline, preprocessing_for
from cbmcore.training.features import network_inputs
from cbmcore.training.parallel import with_shared_statistics


@pytest.mark.parametrize(
    "name",
    [
        "resnet18.a1_in1k",
        "inception_v3.tv_in1k",
        "vit_base_patch32_clip_quickgelu_224.openai",
        "vit_medium_patch16_gap_384.sw_in12k_ft_in1k",  # Stretched, then cropped.
        "vit_base_patch16_sapiens2.fb",  # Not square.
        "deepseek_vit_412m.deepseek_v4_flash_vision_exp",  # With borders.
        "volo_d5_512.sail_in1k",  # Resized to less than its input.
    ],
)
def test_preprocessing_is_timms_own(name, tmp_path):
    if not timm.is_model(name):
        pytest.skip(f"timm {timm.__version__} is older than this model")
    theirs = timm.data.create_transform(**timm.data.resolve_data_config(timm.get_pretrained_cfg(name).to_dict()))
    ours = preprocessing_for(BackboneConfig(name=name), ImageFiles(tmp_path, []))
    for shape in [(240, 333), (401, 230), (100, 100), (77, 80)]:
        image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8))
        torch.testing.assert_close(ours(torch.tensor(ours.decode(image))[None])[0], theirs(image))


def test_features_are_keyed_by_weights_and_transform(generated, tmp_path):
    def features(**changes):
        return network_inputs(inputs, Pipeline.of(config.model_copy(update=changes), inputs))[:]

    inputs = cbmcore.load("cub", generated("cub")).inputs
    reference = timm.create_model("resnet10t").eval()
    file = str(tmp_path / "weights.safetensors")
    safetensors.torch.save_file(reference.state_dict(), file)
    config = BackboneConfig(name="resnet10t", weights=file, image_size=32).resolve(inputs)
    first, preprocessing = features(), preprocessing_for(config, inputs)
    pixels = preprocessing(torch.tensor(preprocessing.decode(Image.open(inputs.paths()[5]).convert("RGB")))[None])
    expected = reference.forward_head(reference.forward_features(pixels), True)[0].detach()
    np.testing.assert_allclose(first[5], expected, atol=1e-4)

    assert not np.allclose(features(image_size=40), first)
    safetensors.torch.save_file(timm.create_model("resnet10t").state_dict(), file)
    assert not np.allclose(features(), first)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda tensors: {f"encoder.{name}": tensor for name, tensor in tensors.items()}, "it lacks conv1.0.weight"),
        (lambda tensors: {name: t for name, t in tensors.items() if "layer4" not in name}, "it lacks layer4"),
        (lambda tensors: tensors | {"conv1.3.weight": torch.zeros(2)}, "size mismatch for conv1.3.weight"),
    ],
)
def test_weights_that_do_not_fit_are_refused(spoil, cause, tmp_path):
    tensors = timm.create_model("resnet10t", num_classes=3).state_dict()
    file = str(tmp_path / "weights.safetensors")
    config = BackboneConfig(name="resnet10t", weights=file)
    safetensors.torch.save_file(tensors, file)
    assert torch.equal(Backbone(config, (32, 32)).body.conv1[0].weight, tensors["conv1.0.weight"])
    safetensors.torch.save_file(spoil(tensors), file)
    with pytest.raises(UserError, match=f"doesn't fit resnet10t: .*{cause}"):
        Backbone(config, (32, 32))


@pytest.mark.parametrize(
    ("name", "size", "parameters"),
    [("resnet20", 32, 269_072), ("two_conv", 224, 2_413_248), ("vit_tiny_patch16_224", 32, None)],
)
def test_shapes(name, size, parameters):
    backbone = Backbone(BackboneConfig(name=name, pretrained=False), (size, size))
    assert backbone(torch.zeros(2, 3, size, size))[0].shape == (2, backbone.width)
    assert parameters in (None, sum(parameter.numel() for parameter in backbone.parameters()))


def test_inception_takes_its_auxiliary_layers_from_a_file_that_has_them(tmp_path):
    tensors = timm.create_model("inception_v3", aux_logits=True).state_dict()
    file = str(tmp_path / "i.safetensors")
    safetensors.torch.save_file(tensors, file)
    backbone = Backbone(BackboneConfig(name="inception_v3", frozen=False, weights=file, aux_weight=0.4), (299, 299))
    assert torch.equal(backbone.body.AuxLogits.conv0.conv.weight, tensors["AuxLogits.conv0.conv.weight"])


def test_bad_backbones_are_named():
    with pytest.raises(UserError, match=r"Unknown backbone 'resnet81'. Did you mean 'resnet18'"):
        BackboneConfig(name="resnet81").resolve(None)
    with pytest.raises(UserError, match="can't read images"):
        BackboneConfig(name="mlp").resolve(ImageFiles("", []))


def test_the_one_cycle_schedule_is_torchs():
    optimiser = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1.0, 50)
    for step in range(49):
        assert TrainConfig().rate(step, 50, 0) == pytest.approx(schedule.get_last_lr()[0])
        optimiser.step()
        schedule.step()
    assert [TrainConfig(schedule="step", step_epochs=2).rate(0, 1, epoch) for epoch in (1, 2, 4)] == pytest.approx(
        [1, 0.1, 0.01]
    )


def test_accumulation_bf16_and_mapped_pixels_change_nothing_beyond_rounding(generated, monkeypatch):
    def output(**changes):
        config = {
            "data.name": "cub",
            "model.name": "cbm",
            "backbone.name": "test_vit",
            "backbone.frozen": False,
            "backbone.pretrained": False,
        }
        config |= {
            "backbone.image_size": 32,
            "train.epochs": 2,
            "train.optimizer": "sgd",
            "train.augment": "crop",
            "train.precision": "fp32",
        }
        return cbmcore.train(config | changes, generated("cub")).observe("test").state

    plain = output()
    torch.testing.assert_close(output(**{"train.accumulation": 5}), plain, atol=1e-4, rtol=0)
    assert 0 < (output(**{"train.precision": "bf16"}) - plain).abs().max() < 0.1
    monkeypatch.setattr("cbmcore.training.run.RESIDENT_BYTES", 0)
    assert torch.equal(output(), plain)


def test_pixels_can_stay_between_0_and_1_and_only_inception_keeps_an_auxiliary_loss():
    inputs = cbmcore.load("toy_shapes", samples=100).inputs
    plain = preprocessing_for(BackboneConfig(name="resnet20", normalise=False), inputs)
    pixels = torch.randint(256, (2, inputs.size, inputs.size, 3), dtype=torch.uint8)
    torch.testing.assert_close(plain(pixels), pixels.permute(0, 3, 1, 2) / 255)
    tuned = {name: BackboneConfig(name=name, frozen=False, aux_weight=0.4) for name in ("inception_v3", "resnet18")}
    assert [config.resolve(None).aux_weight for config in tuned.values()] == [0.4, 0]


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("inception_v3.tv_in1k", 96),
        ("resnet50.a1_in1k", 32),
        ("vit_base_patch32_clip_quickgelu_224.openai", 32),
        ("resnet20", 32),
        ("two_conv", 224),
    ],
)
def test_sharing_batch_statistics_between_gpus_leaves_a_backbone_as_it_was(name, size):
    backbone = Backbone(BackboneConfig(name=name, pretrained=False, frozen=False), (size, size)).eval()
    images, parameters = torch.randn(2, 3, size, size), dict(backbone.named_parameters())
    expected = backbone(images)
    shared = with_shared_statistics(backbone).eval()
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in shared.modules())
    assert all(parameters[key] is value for key, value in shared.named_parameters())
    torch.testing.assert_close(shared(images), expected)
