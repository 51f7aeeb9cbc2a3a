"""What the manual's reference says of a model, a policy or a metric, and what a report cites for it."""

from dataclasses import dataclass
from inspect import cleandoc


@dataclass(frozen=True)
class About:
    """The description, formula and source of a model, a policy or a metric."""

    what: str
    """Markdown, like `departures`."""
    formula: str
    """LaTeX."""
    source: str = ""
    """Empty for what is ours, or common knowledge."""
    departures: str = ""
    """Where we differ from the source."""

    def as_markdown(self) -> str:
        parts = [cleandoc(self.what), f"$$\n{self.formula}\n$$" if self.formula else ""]
        parts.append(f"**Source:** {self.source}." if self.source else "")
        parts.append(f"**Where we depart from it:** {cleandoc(self.departures)}" if self.departures else "")
        return "\n\n".join(filter(None, parts))


BRANSON = "Branson et al. (2010), Visual Recognition with Humans in the Loop"
KOH = "Koh et al. (2020), Concept Bottleneck Models"
MATRYOSHKA = "Chen et al., Matryoshka Concept Bottleneck Models"
MINIMAL = "Almudévar et al., There Was Never a Bottleneck in Concept Bottleneck Models (the Minimal CBM)"

BENCHMARK_NOISE = 0.1
"""The share of each test image's pixels that the benchmark turns black or white. The leaderboard reports on it."""
