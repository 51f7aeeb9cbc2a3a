"""The `status` command."""

import time

from analysis.store.folder import Folder
from analysis.store.schema import ResultsError
from sweeps.engine.commands.display import counts_line, say
from sweeps.engine.storage.lease import is_live


def show_status(location: str) -> None:
    folder = Folder(location)
    status = folder.status()
    if status is None or "counts" not in status:
        raise ResultsError(f"No sweep has run in {folder}. Give the folder that --out named.")
    counts, live = status["counts"], is_live(status)
    if not live:
        counts |= {"running": 0, "left": counts["left"] + counts["running"]}
    state = (
        f"running as process {status['pid']} on {status['host']}"
        if live
        else "stopped"
        if counts["left"]
        else "finished"
    )
    say(f"{status['study']}: {state}, last seen {time.ctime(status['updated'])}")
    say(counts_line(counts))
    for run in status["running"] if live else []:
        say(f"  running: {run['arm']} {run['run_id']} ({run['role']})")
    for run in status["problems"]:
        say(f"  {run['status']}: {run['arm']} {run['run_id']}: {run['error']}")
    if state == "stopped":
        say("The sweep's own command resumes it.")
