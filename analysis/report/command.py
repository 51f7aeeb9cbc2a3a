"""The command `cbmsweep report`, which is also `python -m analysis.report`."""

import argparse
import io
import sys
from functools import partial


def parser(program: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        program,
        description="Write the report of one or more sweeps.",
        formatter_class=partial(argparse.HelpFormatter, width=100),
    )
    parser.add_argument(
        "results",
        nargs="*",
        default=["results"],
        metavar="DIR",
        help="results folders or URIs (default: all under results/)",
    )
    parser.add_argument(
        "--out",
        metavar="DIR",
        help="the folder or URI for index.html (default: DIR/report, or results/report for several)",
    )
    parser.add_argument("--all-runs", action="store_true", help="also show the runs that have left their study")
    parser.add_argument(
        "--every-config", action="store_true", help="with over 1,000 runs, still analyse every config in full"
    )
    parser.add_argument("--samples", action="store_true", help="show your own images, texts and file names")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace files that aren't this study's report, or that have changed"
    )
    return parser


def main(arguments: list[str] | None = None, program: str = "python -m analysis.report") -> int:
    asked = parser(program).parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Users' names may have letters that the output's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")

    from analysis.report.large_studies import load_for_report
    from analysis.report.page import write_report
    from analysis.report.sharing import for_sharing
    from cbmcore.config.errors import UserError
    from cbmcore.store.folder import Folder

    try:
        only = asked.results[0] if len(asked.results) == 1 else "results"
        out = Folder(asked.out) if asked.out else Folder(only).below("report")
        results = load_for_report(asked.results, asked.all_runs, asked.every_config)
        notices = results.problems + results.notices
        if asked.samples:
            from analysis.report.samples import with_samples

            results = with_samples(results, notices)
        shared = for_sharing(results, [str(Folder(location)) for location in asked.results])
        notices.extend(write_report(shared, out, asked.overwrite))
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    for notice in dict.fromkeys(notices):
        print(f"Note: {notice}")
    print(f"Wrote {out}/index.html")
    return 0
