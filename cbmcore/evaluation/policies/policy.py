"""Intervention policies: the interface, the built-in ones, and what a policy's label means."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cbmcore.config.errors import UserError
from cbmcore.config.registry import Registry, is_builtin
from cbmcore.evaluation.needs import checked_needs
from cbmcore.evaluation.policies.judging import judge_classes
from cbmcore.evaluation.policies.situation import Situation
from cbmcore.store.specs import Policy
from cbmcore.training.observed import Observed

Choose = Callable[[Situation, Tensor], Tensor]


@dataclass(frozen=True)
class PolicyDefinition:
    """A registered policy: its function, and what `register_policy` was told of it."""

    choose: Choose
    fit: Callable[[Observed], object] | None = None
    oracle: bool = False
    random: bool = False
    once: bool = False
    needs: tuple[str, ...] = ()
    settings: Callable[[bool], Sequence[object]] | None = None
    """Given whether concepts have costs, the candidates for `fitted`. The best on validation is used."""
    begin: Callable[[Situation], Choose] | None = None
    """Gives a faster `choose` for these same samples, which remembers its earlier calls."""
    weighs_answers: bool = False
    """Whether `fit` gives a `AnswerWeighing`, through which the answers act in place of the model's head."""


POLICIES = Registry[PolicyDefinition](
    "policy", ("prefix", "random", "confidence", "oracle"), lambda definition: not is_builtin(definition.choose)
)
VERSIONS = {"prefix": 3, "interview": 2, "counted": 2, "counted_random": 2}
"""Of the built-in policies, where it isn't 1. Raise one when its curve changes, and stored curves are redone."""


def register_policy(
    name: str,
    *,
    fit: Callable[[Observed], object] | None = None,
    oracle: bool = False,
    random: bool = False,
    once: bool = False,
    needs: Iterable[str] = (),
) -> Callable[[Choose], Choose]:
    """Make a function available in `eval.policies`, and as the objective `correction_auc@NAME`.

    The function takes a `Situation` of N samples and the mask [N, K] of the concepts that are already corrected. It
    returns scores [N, K], and the highest that is left goes next. It is asked again after each correction, for a batch
    of samples at a time. Under `:group`, a group has the mean score of its concepts. If all that are left have −inf,
    that sample gets no further correction.

    Args:
        name: What configs call it.
        fit: Is given the `Observed` validation split first, and its result is `seen.fitted`. When validation itself is
            scored, each half of it is scored with a fit to the other.
        oracle: It may read `seen.truth` and `seen.answers`. The report then marks it.
        random: Its curve is averaged over `eval.repeats`. It should draw from `seen.generator`.
        once: Its order doesn't depend on the corrections, so it is asked only once. That is faster.
        needs: It is left out for a model or dataset that lacks one of these, as in `register_metric`.

    Examples:
        >>> @cbmcore.register_policy("swing")
        ... def swing(seen, corrected):
        ...     swings = [seen.output_if(j, 1).softmax(1) - seen.output_if(j, 0).softmax(1) for j in range(8)]
        ...     return torch.stack(swings, 1).abs().sum(2) * (1 - seen.confidence)
        >>> run = cbmcore.train({"data.name": "table", "model.name": "cbm", "train.lr": 0.02}, "table.csv")
        >>> values = cbmcore.evaluate(run, metrics=["correction_auc@swing", "correction_auc@random"])
        >>> values["correction_auc@swing", 8] > values["correction_auc@random", 8]
        True
    """
    if not re.fullmatch(r"\w+", name) or name == "ceiling":
        raise UserError(f"A policy can't be called '{name}'. Use letters, digits and _.")

    needs = checked_needs(needs)

    def add(choose: Choose) -> Choose:
        POLICIES.register(name)(PolicyDefinition(choose, fit, oracle, random, once, tuple(needs)))
        return choose

    return add


@register_policy("prefix", once=True)
def _prefix(seen: Situation, corrected: Tensor) -> Tensor:
    return -seen.units.expand_as(corrected)


@register_policy("random", random=True, once=True)
def random_order(seen: Situation, corrected: Tensor) -> Tensor:
    draws = torch.rand(len(seen), int(seen.units.max()) + 1, generator=seen.generator)
    return -draws.to(corrected.device)[:, seen.units]


@register_policy("confidence", once=True)
def _confidence(seen: Situation, corrected: Tensor) -> Tensor:
    return -seen.confidence


@register_policy("oracle", oracle=True)
def _oracle(seen: Situation, corrected: Tensor) -> Tensor:
    """Knowing the label, correct whichever unit helps most, and stop once the class is right."""
    merits = torch.full((len(seen), int(seen.units.max()) + 1), -torch.inf, device=corrected.device)
    is_classifier = seen.model.is_classifier
    target = seen.truth.target
    rows = torch.arange(len(seen), device=corrected.device)
    decisive = seen._oracle_view("truth")[0].decisive
    share = (~seen.values.isnan()).double().mean(1)
    if is_classifier:
        rows = rows[decisive(seen.output(), share=share).argmax(1) != target]
    for chunk in rows.split(max(1, 2**21 // (merits.shape[1] * seen.model.outputs))) if len(rows) else ():
        outputs = seen._take(chunk).outputs_if_each(seen.answers[chunk], by_unit=True)
        if is_classifier:
            outputs = decisive(outputs, share=share[chunk, None] + 1 / merits.shape[1])
            is_right, bits = judge_classes(outputs, target[chunk])
            merits[chunk] = 1e3 * is_right - bits.nan_to_num().clamp(max=500)
        else:
            merits[chunk] = -(outputs[..., 0] - target[chunk, None]).square()
    return merits[:, seen.units]


def parse_policy(label: str) -> Policy:
    parts = re.fullmatch(r"(\w+)(:group)?(:realign)?(?::error=(0?\.\d+|[01])|(:second)|(:rates))?", label)
    if not parts:
        form = "NAME[:group][:realign][:error=0.1, :second or :rates]"
        raise UserError(f"The policy '{label}' is not of the form {form}.")
    name, group, realign, error, second, rates = parts.groups()
    definition = POLICIES[name]
    if realign and definition.weighs_answers:
        raise UserError(f"The policy '{label}' can't realign concepts, since its answers act on the class directly.")
    return Policy(
        label,
        name,
        by_group=bool(group),
        error=float(error or 0),
        second=bool(second),
        is_oracle=definition.oracle,
        realign=bool(realign),
        rates=bool(rates),
        weighs_answers=definition.weighs_answers,
    )


def definition_of(policy: Policy) -> PolicyDefinition:
    return POLICIES[policy.name]


def is_random(policy: Policy) -> bool:
    return definition_of(policy).random or not policy.has_perfect_expert


PREFIX = parse_policy("prefix")
