"""Why the autoscaler can't get a node. Ray's status drops the reason, so it is read from the monitor's log files."""

import re
from pathlib import Path

_FILES = ("monitor.log", "monitor.out", "monitor.err")
_REFUSED = re.compile(r"Failed to launch \d+ node(?:s|\(s\)) of type (?P<type>[^\s:.]+)[:.]\s*(?P<reason>.*)")
_LAUNCHED = re.compile(r"Launched \d+ nodes of type (?P<type>[^\s:.]+)")
_SETUP_STEP = re.compile(r"\(\d+/\d+\) (?P<command>.+)")
_SETUP_FAILED = "update-failed"
_COLOURS = re.compile(r"\x1b\[[\d;]*m")


class AutoscalerLog:
    """Follows the monitor's log files from the moment that it is made, so that older failures don't count."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offsets = {name: self._size(name) for name in _FILES}
        self._refusals: dict[str, str] = {}
        """The cloud's reason, for each type of node whose latest launch failed."""
        self._setup_command = ""
        self._has_setup_failed = False

    def failure(self) -> str | None:
        """Describe the failure that keeps nodes from coming, if there is one."""
        for name in _FILES:
            for line in self._new_lines(name):
                self._note(line)
        if self._refusals:
            node_type, reason = list(self._refusals.items())[-1]
            return f"The autoscaler could not start a node of type {node_type}: {reason}."
        if self._has_setup_failed:
            step = f" at `{self._setup_command}`" if self._setup_command else ""
            return f"A new node's setup failed{step}. Its output is in {self._folder}/monitor.out and monitor.err."
        return None

    def forget(self) -> None:
        """Drop the failures so far, once the cluster has what the sweep needs."""
        self._offsets = {name: self._size(name) for name in _FILES}
        self._refusals.clear()
        self._has_setup_failed = False

    def _size(self, name: str) -> int:
        file = self._folder / name
        return file.stat().st_size if file.is_file() else 0

    def _new_lines(self, name: str) -> list[str]:
        size = self._size(name)
        if size == self._offsets[name] or size == 0:
            return []
        with (self._folder / name).open("rb") as file:
            file.seek(self._offsets[name] if size > self._offsets[name] else 0)  # A smaller file has been rotated.
            text = file.read().decode(errors="replace")
            self._offsets[name] = file.tell()
        return _COLOURS.sub("", text).splitlines()

    def _note(self, line: str) -> None:
        refused = _REFUSED.search(line)
        launched = _LAUNCHED.search(line)
        step = _SETUP_STEP.search(line)
        if refused:
            self._refusals[refused["type"]] = refused["reason"][:400].rstrip(". ") or "no reason given"
        elif launched:
            self._refusals.pop(launched["type"], None)
        elif step:
            self._setup_command = step["command"].strip()[:200]
        elif _SETUP_FAILED in line:
            self._has_setup_failed = True
