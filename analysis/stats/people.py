"""Who answers a model's questions in a study's curves, and how a report names them."""

from dataclasses import dataclass

from analysis.stats.cells import Absent, Difference
from analysis.stats.values import Values
from analysis.stats.variants import Variant
from cbmcore.store.specs import Policy

PERFECT_EXPERT = "Corrections are those of a perfect expert, who reads out the dataset's labels."


@dataclass(frozen=True)
class RealAnswers:
    """The most real answers that a study's data has, and the curves that were measured on them."""

    weighed: Policy
    as_facts: Policy | None
    """The same people's answers, given to the model as corrections."""

    @property
    def name(self) -> str:
        """What follows "with" in a sentence."""
        return who_answers(self.weighed)


def who_answers(policy: Policy) -> str:
    """Name the answers of a policy whose expert isn't perfect, in words that can follow "with"."""
    if policy.error:
        return f"simulated answers, of which {policy.error:.0%} are wrong"
    return "single people's recorded answers" if policy.second else "answers drawn at real people's rates"


def real_answers(values: Values) -> RealAnswers | None:
    """Recorded answers come before drawn ones. None if the study has only the labels."""
    policies = [p for p in values.policies if p.has_real_answers and not (p.by_group or p.is_oracle or p.realign)]
    weighed = max((p for p in policies if p.weighs_answers), key=lambda policy: policy.second, default=None)
    if weighed is None:
        return None
    as_facts = [policy for policy in policies if not policy.weighs_answers and policy.second == weighed.second]
    return RealAnswers(weighed, as_facts[0] if as_facts else None)


def gain(values: Values, variant: Variant, policy: str, questions: int) -> Difference | Absent:
    """Return what so many questions add to the score, paired by seed and by sample."""
    before, after = (values.point_of_curve(variant, policy, k) for k in (0, questions))
    return Difference.paired(after, before)
