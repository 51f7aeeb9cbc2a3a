"""Finding and reading annotation files, with messages that name the file and the line."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from cbmcore.config.errors import UserError, some

T = TypeVar("T")


def locate(path: Path | None, *candidates: str, source: str) -> Path:
    """Return the first of the candidates that exists below `path`. `source` says where to get the data."""
    if path is None:
        raise UserError(f"Pass --data with the folder that holds {candidates[0]}. It comes from {source}.")
    tried = [path / candidate for candidate in candidates]
    for found in tried:
        if found.exists():
            return found
    raise UserError(f"{Path(candidates[0]).name} is missing: looked for {some(tried)}. It comes from {source}.")


def read_text(path: Path, encoding: str = "utf-8-sig", fix: str = "Save it as UTF-8.") -> str:
    try:
        return path.read_text(encoding)
    except (UnicodeError, LookupError) as error:
        raise UserError(f"{path} can't be read as text ({error}). {fix}") from None
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror}.") from None


def read_lines(path: Path, parse: Callable[[str], T], expected: int | None = None) -> list[T]:
    """Strip and parse each non-empty line of a file."""
    rows = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        try:
            line = line.strip()
            if line:
                rows.append(parse(line))
        except (ValueError, IndexError, KeyError):
            raise damaged(path, f"line {number} ('{line[:50]}') is not in the expected format") from None
    if not rows or expected not in (None, len(rows)):
        raise damaged(path, f"it has {len(rows):,} rows" + (f", not {expected:,}" if expected else ""))
    return rows


def read_numbered(path: Path, parse: Callable[[str], T], expected: int | None = None) -> list[T]:
    """Parse the values of `ID VALUE` lines, in the order of their ids, which must be 1 to n."""

    def entry(line: str) -> tuple[int, T]:
        key, value = line.split(maxsplit=1)
        return int(key), parse(value)

    rows = sorted(read_lines(path, entry, expected), key=lambda row: row[0])
    if [key for key, _ in rows] != list(range(1, len(rows) + 1)):
        raise damaged(path, f"its ids are not 1 to {len(rows):,}")
    return [value for _, value in rows]


def numbers(width: int) -> Callable[[str], list[float]]:
    """Return a parser for a line of exactly `width` numbers."""

    def parse(text: str) -> list[float]:
        values = [float(word) for word in re.split(r"[\s,]+", text.strip("[] "))]
        if len(values) != width:
            raise ValueError(text)
        return values

    return parse


def one_of(values: Iterable[object]) -> Callable[[str], int]:
    """Return a parser that gives the position of a value among the allowed ones."""
    return {str(value): position for position, value in enumerate(values)}.__getitem__


def damaged(path: Path, how: str) -> UserError:
    return UserError(f"{path} is truncated or damaged: {how}. Restore it from the original download.")
