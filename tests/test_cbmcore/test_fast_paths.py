"""Each fast path against the short reference that it stands beside."""

import numpy as np
import pytest
import torch
from torch import nn

import cbmcore
from cbmcore.data.images.inputs import open_image
from cbmcore.data.images.pixels import Noise
from cbmcore.evaluation.curves import interventions
from cbmcore.evaluation.policies import situation
from cbmcore.evaluation.policies.judging import judge_classes
from cbmcore.evaluation.policies.policy import parse_policy
from cbmcore.models.baselines import ecbm
from cbmcore.models.baselines.scbm import OffDiagonalPrecision
from cbmcore.models.encoders.backbones import BackboneConfig
from cbmcore.models.encoders.pipeline import Pipeline
from cbmcore.models.layers.summed import summing
from cbmcore.runtime.direct_adam import DirectAdam
from cbmcore.training import features
from cbmcore.training.inference import frozen_trace

from support import blobs, model_config


@pytest.fixture(scope="module")
def mixed_table(tmp_path_factory):
    """With a categorical concept, and unknown values."""
    frame = blobs().assign(shape=lambda frame: frame.label.map(lambda label: "abcabcab"[int(label[-1])] * 4))
    frame.loc[::7, ["shape", "a::c1"]] = None
    file = tmp_path_factory.mktemp("mixed") / "table.csv"
    frame.to_csv(file, index=False)
    return file


@pytest.mark.parametrize(
    ("name", "extra"),
    [(name, {}) for name in ("cbm", "cem", "hybrid", "pcbm", "pcbm_h", "probcbm", "intcem", "mixcem")]
    + [("minimal", {"model.head_hidden": 8}), ("matryoshka", {"model.shared_head": True, "model.head_hidden": 8})],
)
def test_running_sums_give_the_curves_of_predicting_afresh(name, extra, mixed_table, monkeypatch):
    config = model_config(name, mixed_table) | extra | {"train.epochs": 4}
    seen = cbmcore.train(config, mixed_table).observe("test")
    labels = ("prefix", "random:group", "confidence:error=0.2", "oracle", "oracle:group", "ectp")

    def curves():
        return [
            interventions.Simulation(seen, parse_policy(label), interventions.PolicyTuning()).curve()
            for label in labels
        ]

    assert summing(seen.model)
    fast = curves()
    for module in (interventions, situation):
        monkeypatch.setattr(module, "summing", lambda model: None)
    for ours, reference in zip(fast, curves(), strict=True):
        assert (ours.score != reference.score).float().mean() < 0.002  # Rounding may turn a near tie.
        assert ((ours.bits - reference.bits).abs() > 1e-3).float().mean() < 0.005


def test_a_users_subclass_is_asked_for_its_own_predictions(table):
    @cbmcore.register_model("deaf")
    class Deaf(cbmcore.built_in.MODELS["cbm"]):
        def predict(self, state, correction=None, level=None):
            return super().predict(state)

    values = cbmcore.evaluate(cbmcore.train(model_config("deaf", table), table), metrics=["correction_auc"])
    assert values["correction_auc", 8] == pytest.approx(values["accuracy", 8])


@pytest.mark.parametrize("seed", range(3))
def test_judging_is_argmax_and_log_softmax_also_in_ties(seed):
    torch.manual_seed(seed)
    output, target = (3 * torch.randn(50, 4, 6)).round(), torch.randint(6, (50,))
    output[0] = 0
    is_right, bits = judge_classes(output, target)
    assert torch.equal(is_right, output.argmax(2) == target[:, None])
    torch.testing.assert_close(bits * np.log(2), -output.log_softmax(2)[torch.arange(50), :, target])


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_direct_adam_takes_torchs_steps(kind):
    ours, theirs = ([nn.Parameter(torch.arange(5.0)), nn.Parameter(torch.ones(2))] for _ in range(2))
    direct = DirectAdam([{"params": ours, "lr": 0.1}], 0.3, kind is torch.optim.AdamW)
    for parameters, optimiser in ((ours, direct), (theirs, kind(theirs, 0.1, weight_decay=0.3, fused=True))):
        for step in range(6):
            optimiser.zero_grad()
            sum(parameter.sin().sum() for parameter in parameters[: 1 + step // 3]).backward()
            optimiser.step()
    assert all(map(torch.equal, ours, theirs))


@pytest.mark.parametrize("corrected", [False, True])
def test_ecbms_gradient_is_autograds(corrected, table):
    seen = cbmcore.train(model_config("ecbm", table) | {"train.epochs": 2}, table).observe("val")
    with torch.no_grad():
        inference = ecbm._Inference(seen.model, seen.state)
    point = ecbm.Solution(*(torch.randn(len(seen), 8).requires_grad_() for _ in range(2)))
    expected = torch.autograd.grad(ecbm_energy(inference, point, corrected), point)
    with torch.no_grad():
        torch.testing.assert_close(tuple(inference.gradient(point, corrected)), expected, atol=1e-5, rtol=1e-3)


def test_scbms_penalty_and_its_gradient():
    torch.manual_seed(0)
    entries = (torch.randn(3, 5, 5).double() + 3 * torch.eye(5)).requires_grad_()
    factor, weights = entries.tril(), torch.tensor([1.0, 2.0, -1.0]).double()
    values = OffDiagonalPrecision.apply(factor), (factor @ factor.mT).inverse().tril(-1).abs().sum((1, 2))
    torch.testing.assert_close(*values)
    torch.testing.assert_close(*(torch.autograd.grad(own @ weights, entries, retain_graph=True) for own in values))


def test_sharded_and_traced_features_are_the_networks_and_an_interruption_loses_one_shard(generated, monkeypatch):
    monkeypatch.setattr(features, "_LEAST_IN_A_SHARD", 20)
    monkeypatch.setattr(features, "_LEAST_FOR_A_TRACE", 0)
    inputs = cbmcore.load("cub", generated("cub")).inputs
    config = BackboneConfig(name="resnet10t", pretrained=False, image_size=40).resolve(inputs)
    pipeline = Pipeline.of(config, inputs)
    first = features.Extraction(inputs, pipeline, Noise(0.2))
    first.shard(20)
    assert isinstance(first._image_network, torch.jit.ScriptModule)
    second = features.Extraction(inputs, pipeline, Noise(0.2))
    assert second.missing_shards() == [0, 40, 60]

    preprocessing = pipeline.preprocessing
    (pixels,) = Noise(0.2).on(
        [np.stack([preprocessing.decode(open_image(path, inputs.decoding)) for path in inputs.paths()])], range(72)
    )
    expected = pipeline.build().eval()(preprocessing(torch.from_numpy(pixels)))[0].detach()
    np.testing.assert_allclose(second.features()[:], expected, atol=1e-4 * expected.abs().max())
    assert second.missing_shards() == []


def test_a_network_whose_trace_would_be_wrong_stays_as_it_is():
    class ByBatchSize(nn.Sequential):
        def forward(self, images):
            return (super().forward(images) * len(images.tolist()),)

    network = ByBatchSize(nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2)).eval()
    assert frozen_trace(network, torch.rand(2, 3, 4, 4)) is network


def ecbm_energy(inference, point, corrected):
    model, p, weights = inference.model, (2 * point.concept_logits).sigmoid(), point.class_logits.softmax(1)

    def class_energy(scores):
        return ((weights * scores).sum(1) / (weights @ model.classes).norm(dim=1)).sum()

    squared_length = inference.constant + p * (inference.linear + p * inference.quadratic)
    image_to_concepts = ((inference.absent + inference.gap * p) * squared_length.rsqrt()).sum()
    concepts_to_class = class_energy(model.class_scores(inference.base + p @ inference.shift, 1))
    if corrected:
        return image_to_concepts + model.config.correction_weight * concepts_to_class
    return image_to_concepts + class_energy(inference.image_scores) + 0.01 * concepts_to_class
