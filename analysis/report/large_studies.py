"""Reading a study of thousands of runs for its report, without opening every file."""

from collections.abc import Sequence
from dataclasses import replace

from analysis.stats.comparison import comparisons
from cbmcore.config.errors import Damaged
from cbmcore.store.folder import Folder
from cbmcore.store.reader import SMALL_TABLES, Reader
from cbmcore.store.results import StoredResults, as_frame

MOST_RUNS = 1000
MOST_CONFIGS = 32


def load_for_report(locations: Sequence[str], all_runs: bool, every_config: bool) -> StoredResults:
    """Load results. Over `MOST_RUNS`, every run gives its metrics, but only the best configs give the rest."""
    count = sum(len(folder.run_ids()) for location in locations for folder in Folder(location).stores())
    is_large = count > MOST_RUNS and not every_config
    reader = Reader(["metrics"] if is_large else None, all_runs=all_runs).of(locations)
    reader.save_indexes()
    results = reader.results()
    if not is_large:
        return results

    found = comparisons(results)
    detailed = dict.fromkeys(
        run_id for comparison in found for variant in comparison.foremost(MOST_CONFIGS) for run_id in variant.run_ids
    )
    tables = {}
    for name in (name for name in SMALL_TABLES if name != "metrics"):
        pieces = []
        for run_id in detailed:
            try:
                pieces.append(results.files[run_id].read(name))
            except Damaged as error:
                results.problems.append(f"{error} That run's {name} are left out.")
        tables[name] = as_frame(name, pieces)
    if any(len(comparison.variants) > MOST_CONFIGS for comparison in found):
        results.notices.append(
            f"These results hold {count:,} runs. Tables of metrics have every config, but only the {MOST_CONFIGS} best "
            "on validation get intervals, curves, efficiency fits and warnings. --every-config gives all of them."
        )
    return replace(results, detailed=frozenset(detailed), **tables)
