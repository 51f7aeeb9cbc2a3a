"""What the reader has to tell of a table that it could read."""

from dataclasses import dataclass, field


@dataclass
class Findings:
    """The notes and warnings that are gathered while a table is read."""

    notes: list[str] = field(default_factory=list)
    """What was done, as the user asked or the manual says."""
    warnings: list[str] = field(default_factory=list)
    """What may be right, and only the user can know."""
