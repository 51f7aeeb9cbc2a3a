"""The manual's reference pages, written from the code: `python -m tools.reference docs`."""

from tools.reference import commands, keys, methods

_NOTE = "<!-- Written by `python -m tools.reference docs`. Edit the code, not this page. -->"


def pages() -> dict[str, str]:
    """By their path in the manual."""
    written = {
        "commands": commands.commands_page(),
        "keys": keys.page(),
        "models": methods.models_page(),
        "policies": methods.policies_page(),
        "metrics": methods.metrics_page(),
    }
    return {f"reference/{name}.md": f"{_NOTE}\n\n{text.strip()}\n" for name, text in written.items()}
