"""The `export` command."""

import shlex
from pathlib import Path

from cbmcore.exporting.exporter import cut_to_budget
from cbmcore.exporting.onnx_file import to_onnx
from cbmcore.swept import choose_run
from sweeps.engine.commands.display import say


def export_run(
    location: str,
    run_id: str | None,
    budget: int | None,
    target: float,
    out: Path,
    overwrite: bool = False,
    onnx: bool = False,
) -> None:
    stored, rule = choose_run(location, budget, run_id)
    if rule:
        say(f"Selected run {stored.row['run_id']}: {rule}")
    export = cut_to_budget(stored.weights(), budget, target, stored.provenance(), stored.test_scores())
    export.write(out, overwrite, to_onnx(export) if onnx else b"")
    say(f"Wrote {out} with {export.budget} concepts. Next: cbmsweep predict {shlex.quote(str(out))} INPUT")
