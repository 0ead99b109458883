"""Prevents an export from writing into its input or its run, also through symbolic links."""

import os
from collections.abc import Iterator

from scanner.data.patterns import find_pattern_base
from scanner.errors import RefusedError
from scanner.runs.run import Run
from scanner.runs.source import get_input_config
from scanner.storage.location import Location


def validate_no_overlap(output_directory: Location, run: Run) -> None:
    """Check that the output neither contains nor is inside the run or its input.

    Args:
        output_directory: The export's destination, which need not exist.
        run: The run to export.

    Raises:
        RefusedError: The locations overlap.
    """
    config = get_input_config(run)
    input_urls = filter(None, [*config.data_roots, config.column_options.image_root])
    protected_roots = [
        ("run", run.directory),
        ("run", run.root_directory),
        *(("input", find_pattern_base(Location(url))) for url in input_urls),
    ]
    resolved_output = _resolve_symlinks(output_directory)
    for label, root in protected_roots:
        # A scan follows symbolic links, so their targets are input too.
        follows_links = label == "input" and output_directory.is_local
        link_targets = _find_symlink_targets(root.url, set()) if follows_links else ()
        if root.contains(output_directory) or any(
            _is_overlapping(location, resolved_output)
            for location in (_resolve_symlinks(root), *link_targets)
        ):
            detail = "" if _is_overlapping(root, output_directory) else ", through a symbolic link"
            raise RefusedError(
                f"--out {output_directory} overlaps the {label} {root}{detail}. "
                "Specify a directory outside it."
            )


def _is_overlapping(first: Location, second: Location) -> bool:
    return first.contains(second) or second.contains(first)


def _resolve_symlinks(location: Location) -> Location:
    return Location(os.path.realpath(location.url)) if location.is_local else location


def _find_symlink_targets(directory: str, visited: set[str]) -> Iterator[Location]:
    """Yield the target of every symbolic link below a local directory, except hidden ones."""
    if "://" in directory or (real_path := os.path.realpath(directory)) in visited:
        return
    visited.add(real_path)
    try:
        entries = [entry for entry in os.scandir(directory) if not entry.name.startswith(".")]
    except OSError:  # it is a file, or else listing the input reports the error later
        return
    for entry in entries:
        if entry.is_symlink():
            yield _resolve_symlinks(Location(entry.path))
        if entry.is_dir():
            yield from _find_symlink_targets(entry.path, visited)
