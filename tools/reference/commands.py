"""The page of the commands, from their help texts."""

import re
from typing import Any

import typer.main

from analysis.report import command as report
from sweeps.cli.app import app

_COMMANDS = """# Commands

`cbmsweep COMMAND --help` prints the same. The exit status is 0 if all went well, 1 if a run failed or an arm has no
result, and 2 for a mistake in the input.
"""


def commands_page() -> str:
    commands: Any = typer.main.get_command(app)
    parts = [_COMMANDS]
    for name, command in commands.commands.items():
        options = _report_options() if name == "report" else _options(command)
        parts.append(f"## cbmsweep {name}\n\n{command.help}\n\n{options}")
    return "\n".join(parts)


def _options(command: Any) -> str:
    rows = [f"| `{_usage(option)}` | {_meaning(option)} |" for option in command.params]
    return "\n".join(["| Option | Meaning |", "|---|---|", *rows, ""]) if rows else ""


def _report_options() -> str:
    usage = report.parser("cbmsweep report").format_help()
    return f"`python -m analysis.report` is the same command. See [the report](report.md).\n\n```text\n{usage}```\n"


def _usage(option: Any) -> str:
    if option.param_type_name == "argument":
        return option.metavar or option.name.upper()
    names = ", ".join([*option.opts, *option.secondary_opts])
    return f"{names} {option.metavar}" if option.metavar else names


def _meaning(option: Any) -> str:
    sentences = [re.sub(r"\[default: (.*)\]", r"Default: \1.", option.help or "")]
    if option.default and not callable(option.default) and not getattr(option, "is_flag", False):
        sentences.append(f"Default: {option.default}.")
    return " ".join(filter(None, sentences))
