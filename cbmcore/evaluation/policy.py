"""An intervention policy's label, and what it means."""

import re
from dataclasses import dataclass
from typing import Self

from cbmcore.base.errors import UserError, unknown

VERSIONS = {"prefix": 2, "random": 1, "confidence": 1, "oracle": 1}
"""The built-in policies. Raise a version when its curve changes, and stored curves are computed again."""


@dataclass(frozen=True)
class Policy:
    label: str
    """`NAME[:group][:error=P]`, such as `random:group` or `prefix:error=0.1`."""
    name: str
    by_group: bool = False
    error: float = 0.0
    """The chance that the expert gives a wrong value."""

    @classmethod
    def parse(cls, label: str) -> Self:
        parts = re.fullmatch(r"(\w+)(:group)?(?::error=(0?\.\d+|[01]))?", label)
        if not parts:
            raise UserError(f"The policy '{label}' is not of the form NAME[:group][:error=0.1].")
        if parts[1] not in VERSIONS:
            raise unknown("policy", parts[1], VERSIONS)
        return cls(label, parts[1], bool(parts[2]), float(parts[3] or 0))

    @property
    def is_random(self) -> bool:
        return self.name == "random" or self.error > 0

    @property
    def follows_prefixes(self) -> bool:
        """Whether k corrections are the model's first k concepts, which a matched head can read."""
        return self.name == "prefix" and not self.by_group


PREFIX = Policy.parse("prefix")
