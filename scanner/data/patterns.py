"""Expansion of the globs and brace ranges in `DATA`, on any storage."""

import glob
import math
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from braceexpand import braceexpand
from fsspec.utils import glob_translate

from scanner.data.file_types import is_hidden
from scanner.errors import RefusedError
from scanner.storage.location import Location
from scanner.utils.concurrency import map_in_threads

MAX_BRACE_EXPANSIONS = 1_000_000

_MAGIC_PATTERN = re.compile(r"[*?\[{]")
_RANGE_PATTERN = re.compile(r"\{(-?\d{1,30})\.\.(-?\d{1,30})")


def expand_patterns(
    roots: Sequence[Location], output_directory: Location
) -> tuple[dict[Location, str | None], list[Location]]:
    """Replace each root that does not exist literally by the files and directories it matches.

    Args:
        roots: Paths, URLs and patterns.
        output_directory: No wildcard matches it or its files.

    Returns:
        The result of `get_entry_type` for each file or directory, and each pattern's base.

    Raises:
        RefusedError: A glob matches nothing, or a pattern has too many expansions.
    """
    entry_types = dict(zip(roots, map_in_threads(Location.get_entry_type, roots), strict=True))
    patterns = [root for root in roots if not entry_types[root] and _MAGIC_PATTERN.search(root.url)]
    bases = [*map(find_pattern_base, patterns)]
    matches: set[Location] = set()
    for pattern, base in zip(patterns, bases, strict=True):
        del entry_types[pattern]
        names = _expand_braces(pattern.url.removeprefix((base / "").url))
        locations = {base / name for name in names if not glob.has_magic(name)} | {
            location
            for name in filter(glob.has_magic, names)
            for location in _expand_glob(base, name.split("/"))
            if not output_directory.contains(location)
        }
        if not locations:
            raise RefusedError(f"{pattern} does not exist, and matches no file as a pattern.")
        matches |= locations
    match_types = map_in_threads(Location.get_entry_type, matches)
    return entry_types | dict(zip(matches, match_types, strict=True)), bases


def find_pattern_base(root: Location) -> Location:
    """Return the longest part of `root` that is literal, because it exists or is no pattern."""
    while _MAGIC_PATTERN.search(root.url.partition("://")[2].partition("/")[2] or root.url):
        if root.exists() or "/" not in root.url.rpartition("://")[2]:
            break
        root = root.parent
    return root


def _expand_braces(pattern: str) -> list[str]:
    ranges = _RANGE_PATTERN.findall(pattern)
    if math.prod(abs(int(stop) - int(start)) + 1 for start, stop in ranges) > MAX_BRACE_EXPANSIONS:
        raise RefusedError(
            f"{pattern} has over {MAX_BRACE_EXPANSIONS:,} expansions. Pass a glob or a directory."
        )
    try:
        return [*braceexpand(pattern, escape=False)]
    except ValueError:  # the braces are unbalanced
        return [pattern]


def _expand_glob(directory: Location, components: list[str]) -> Iterator[Location]:
    """Unlike `glob`, report a directory that cannot be listed, whose rows would be dropped."""
    if not components:
        yield directory
    elif directory.get_entry_type() != "directory":
        return
    elif components[0] == "**":
        with directory.translate_errors("match the files in"):
            pattern = re.compile(glob_translate("/".join(components)))
        names = filter(pattern.match, directory.list_files(recursive=True))
        yield from (directory / name for name in names if not is_hidden(name))
    else:
        names_in_directory = directory.list_names()
        matches = [name for name in names_in_directory if name == components[0]] or [
            name
            for name in names_in_directory
            if fnmatchcase(name, components[0]) and not is_hidden(f"{name}/")
        ]
        for name in matches:
            yield from _expand_glob(directory / name, components[1:])
