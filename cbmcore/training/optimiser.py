"""Building the optimiser that the `train.*` keys describe."""

from collections.abc import Iterable

import torch
from torch import nn

from cbmcore.config.train import TrainConfig
from cbmcore.runtime.direct_adam import DirectAdam


def build_optimiser(
    train: TrainConfig, network: nn.Module, head: Iterable[nn.Parameter], backbone: Iterable[nn.Parameter]
) -> torch.optim.Optimizer | DirectAdam:
    """Make one parameter group each for the head, the backbone and the rest. `peak` holds a group's full rate."""
    in_head = set(head)
    in_backbone = set(backbone)
    in_rest = set(network.parameters()) - in_head - in_backbone
    groups = []
    for members, rate in ((in_head, train.head_lr), (in_backbone, train.backbone_lr), (in_rest, train.lr)):
        if members:
            # A checkpoint numbers the parameters, so they keep the network's order.
            parameters = [parameter for parameter in network.parameters() if parameter in members]
            groups.append({"params": parameters, "peak": rate or train.lr})
    if train.optimizer == "sgd":
        # Not fused: fused SGD fails when a parameter gets its first gradient later than the others.
        return torch.optim.SGD(groups, train.lr, train.momentum, weight_decay=train.weight_decay, foreach=True)
    if not in_backbone:  # A backbone's loss may be scaled, which needs torch's own optimiser.
        return DirectAdam(groups, train.weight_decay, train.optimizer == "adamw")
    adam = torch.optim.AdamW if train.optimizer == "adamw" else torch.optim.Adam
    return adam(groups, train.lr, weight_decay=train.weight_decay, fused=True)
