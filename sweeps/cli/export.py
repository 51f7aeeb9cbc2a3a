"""The `export` command."""

import shlex
from pathlib import Path

from cbmcore.exporting.exporter import TrustMode
from cbmcore.exporting.onnx_file import to_onnx
from cbmcore.exporting.own_answers import fitted_to_answers
from cbmcore.exporting.trust_record import trust_sentences
from cbmcore.swept import choose_run
from sweeps.engine.display import say


def export_run(
    location: str,
    run_id: str | None,
    budget: int | None,
    target: float,
    out: Path,
    overwrite: bool = False,
    onnx: bool = False,
    trust: TrustMode = "weighed",
    answers: Path | None = None,
) -> None:
    stored, rule = choose_run(location, budget, run_id)
    if rule:
        say(f"Selected run {stored.row['run_id']}: {rule}")
    export = stored.export(budget, target, trust)
    if answers:
        export, notes = fitted_to_answers(export, answers, {})
        for note in notes:
            say(f"Note: {note}")
    export.write(out, overwrite, to_onnx(export) if onnx else b"")
    if not export.description["side_inputs"]:
        say(" ".join(trust_sentences(export.description["answers"])))
    for warning in export.description["warnings"]:
        say(f"Warning: {warning}")
    say(f"Wrote {out} with {export.budget} concepts. Next: cbmsweep predict {shlex.quote(str(out))} INPUT")
