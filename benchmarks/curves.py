"""All correction curves of `mcbm_cub`'s four models on CUB features, on one thread, against the first release."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import released, workloads
from benchmarks.harness.measuring import process
from sweeps.mcbm_cub import POLICIES
from sweeps.protocols import FROZEN

_SIDE = Path(__file__).parent / "harness/corrections_side.py"


class Timed(NamedTuple):
    training: float
    curves: float
    means: dict[str, float]


def timed(
    code: Path, table: Path, configs: list[dict[str, object]], policies: str, repeats: int, threads: int
) -> list[Timed]:
    texts = json.dumps([{"data.name": "table"} | config for config in configs])
    output = process(*released.python_of(code), _SIDE, texts, table, policies, repeats, threads)[2]
    return [Timed(*json.loads(line)) for line in output.splitlines()]


def largest_gap(first: Timed, second: Timed) -> float:
    return max(abs(mean - second.means[name]) for name, mean in first.means.items())


def run(scratch: Path) -> Iterator[str]:
    data, origin = workloads.cub_features()
    workloads.save_as_table(data, table := scratch / "table.parquet")
    recipe = {key: value for key, value in FROZEN.items() if key.startswith(("model.", "train."))}
    configs = [recipe | {"model.name": name} for name in ("cbm", "matryoshka", "minimal", "minimal_matryoshka")]
    old, new = (
        timed(code, table, configs, POLICIES["eval.policies"], 3, 1) for code in released.sides(scratch).values()
    )
    before, now = (sum(own.curves for own in side) for side in (old, new))
    yield (
        f"on {origin}: {now:.2f} s against {before:.2f} s ({before / now:.1f}x). "
        f"The curves' means differ by at most {max(map(largest_gap, old, new)):.1e}"
    )
