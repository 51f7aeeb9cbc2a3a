"""Trying a user's policy on an untrained model, so that a mistake in it shows before any training."""

from dataclasses import replace

import numpy as np
import torch

from cbmcore.data.dataset import Dataset
from cbmcore.evaluation.curves.corrections import mean_curve
from cbmcore.evaluation.part import Context
from cbmcore.evaluation.policies.situation import PolicyError
from cbmcore.models.encoders.backbones import BackboneConfig
from cbmcore.models.protocol import Batch
from cbmcore.store.specs import Policy
from cbmcore.training.config import RunConfig
from cbmcore.training.network import Blueprint, Network
from cbmcore.training.observed import Observed

_ROWS = 11
_FEATURES = 16


def check_policy(policy: Policy, config: RunConfig, dataset: Dataset) -> str | None:
    """Try a policy on an untrained model. Raise if it breaks the interface, and return any other error as a warning."""
    if config.model_type.no_concepts:
        return None
    with torch.random.fork_rng(devices=[]):
        seen = _untrained(config, dataset)
        try:
            mean_curve(seen, replace(policy, second=False, rates=False), Context(lambda split: seen, repeats=1))
        except PolicyError:
            raise
        except Exception as error:
            return f"On an untrained {config.model.name}, the policy '{policy.name}' raised {error!r}."
    return None


@torch.no_grad()
def _untrained(config: RunConfig, dataset: Dataset) -> Observed:
    order = np.arange(config.concept_count(dataset))
    rows = dataset.rows("train")
    concepts = dataset.concepts[: len(order)]
    network = Network(Blueprint(BackboneConfig(), config.model, concepts, dataset.target, None, _FEATURES, 0, "fp32"))
    model = network.eval().model
    rows = rows[np.linspace(0, len(rows) - 1, _ROWS).astype(int)]
    values = torch.from_numpy(dataset.concept_values[rows][:, order])
    model.columns.fit(values, balance=False)
    truth = Batch(*model.columns.encode(values), torch.from_numpy(dataset.labels[rows]))
    state = model.encode(torch.randn(_ROWS, _FEATURES))
    model.calibrate(state, truth)
    return Observed(network, dataset, order, 0, "test", rows, state, truth)
