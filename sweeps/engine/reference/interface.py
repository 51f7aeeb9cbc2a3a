"""The pages of the Python interface and of the commands, from their docstrings and help texts."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import typer.main

import analysis
import cbmcore
import sweeps
from sweeps.benchmark import benchmark_of
from sweeps.engine.cli import app

_PYTHON = """# Python interface

These names, `sweeps.protocols`, the commands, the config keys and the stored formats are public, and will keep working
in later releases. Other modules may change. The examples assume a file `table.csv`, and a study of it in
`results/example`.
"""
_COMMANDS = """# Commands

`cbmsweep COMMAND --help` prints the same. The exit status is 0 if all went well, 1 if a run failed or an arm has no
result, and 2 for a mistake in the input.
"""
_REPORT = """## python -m analysis.report

`python -m analysis.report [DIR ...]` writes [the report](report.md) of these results, or of all under `results/`.

| Option | Meaning |
|---|---|
| `--out DIR` | Where to write it. Default: `DIR/report`, or `results/report` for several |
| `--all-runs` | Also show the runs that have left their study |
| `--every-config` | With over 1,000 runs, still analyse every config in full |
"""


def python_page() -> str:
    parts = [_PYTHON]
    for package in (sweeps, analysis, cbmcore):
        parts.append(f"## {package.__name__}\n")
        for name in package.__all__:
            parts += _entry(f"{package.__name__}.{name}", getattr(package, name))
        if package is sweeps:
            parts += _entry("sweeps.benchmark.benchmark_of", benchmark_of)
    return "\n".join(parts)


def _entry(name: str, item: Any) -> Iterator[str]:
    yield f"### {name}\n"
    if inspect.isfunction(item):
        yield f"`{name}{_signature(item)}`\n"
    if item.__doc__ and not item.__doc__.startswith(f"{item.__name__}("):  # A dataclass makes one up.
        yield _markdown(item.__doc__) + "\n"
    if inspect.isclass(item):
        yield from _members(item)


def _members(kind: type) -> Iterator[str]:
    """Its fields, unless its docstring lists them, and its methods that have a docstring."""
    lines = []
    for owner in (
        own for own in reversed(kind.__mro__) if own.__module__.startswith(("cbmcore", "sweeps", "analysis"))
    ):
        fields = re.findall(r'^    ([a-z]\w*): .*\n(?:    """((?s:.*?))""")?', inspect.getsource(owner), re.MULTILINE)
        declared = [
            (name, doc) for name, doc in fields if name in inspect.get_annotations(owner) and name != "model_config"
        ]
        lines += [f"- `{name}`" + (f": {' '.join(doc.split())}" if doc else "") for name, doc in declared]
    if lines and "Args:" not in (kind.__doc__ or ""):
        yield "\n".join(lines) + "\n"
    for name, member in vars(kind).items():
        if not name.startswith("_") and (inspect.isfunction(member) or hasattr(member, "func")) and member.__doc__:
            call = _signature(member) if inspect.isfunction(member) else ""
            yield f"**`{kind.__name__}.{name}{call}`**\n\n{_markdown(member.__doc__)}\n"


def _signature(function: Any) -> str:
    parameters = [own.replace(annotation=own.empty) for own in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([own for own in parameters if own.name != "self"]))


def _markdown(docstring: str) -> str:
    text, _, example = inspect.cleandoc(docstring).partition("\nExample:\n")
    text, _, arguments = text.partition("\nArgs:\n")
    arguments = re.sub(r"(?m)^    (\w+):", r"- `\1`:", re.sub(r"\n {8}", " ", arguments))
    example = f"```pycon\n{textwrap.dedent(example).strip()}\n```" if example else ""
    return "\n\n".join(part.strip() for part in (text, arguments, example) if part.strip())


def commands_page() -> str:
    commands: Any = typer.main.get_command(app)
    parts = [_COMMANDS]
    for name, command in commands.commands.items():
        rows = [f"| `{_usage(option)}` | {_meaning(option)} |" for option in command.params]
        table = "\n".join(["| Option | Meaning |", "|---|---|", *rows, ""]) if rows else ""
        parts.append(f"## cbmsweep {name}\n\n{command.help}\n\n{table}")
    return "\n".join([*parts, _REPORT])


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
