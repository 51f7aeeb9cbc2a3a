"""`python -m analysis.leaderboard DOCS [--ship RESULTS]` writes the manual's leaderboard from the shipped results."""

import argparse
from pathlib import Path

from analysis.leaderboard.page import page, pictures
from analysis.leaderboard.scoring import entries_of
from analysis.leaderboard.shipped import SHIPPED, read_shipped, to_parquet, updated
from analysis.results import load
from cbmcore.store.output import Output

_CHECKED_IN = Output(overwrite=True)  # These files come from git, and this command exists to replace them.

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m analysis.leaderboard", description=__doc__)
    parser.add_argument("docs", type=Path, help="the manual's folder")
    parser.add_argument(
        "--ship", metavar="RESULTS", help="first ship this benchmark's results for the tasks that it ran"
    )
    asked = parser.parse_args()
    if asked.ship:
        new = entries_of(load(asked.ship))
        if new is None:
            parser.error(f"{asked.ship} holds no benchmark.")
        _CHECKED_IN.write_file(SHIPPED, to_parquet(updated(read_shipped(SHIPPED), new)))
    shipped = read_shipped(SHIPPED)
    _CHECKED_IN.write_file(asked.docs / "leaderboard.md", page(shipped).encode())
    for path, picture in pictures(shipped).items():
        _CHECKED_IN.write_file(asked.docs / path, picture)
