"""Finds the directory that a table's paths start from, and the files that they name."""

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from scanner.data.listing import FileListing
from scanner.data.paths import PathResolver, get_unicode_variants
from scanner.schema import Status
from scanner.storage.location import FileVersion, Location

MAX_PROBED_PATHS = 64


class LocatedPaths(NamedTuple):
    """The files of a table's distinct paths.

    Attributes:
        resolver: The resolver that finds the most of them.
        versions: The version of each existing file, by URL.
        unresolved_count: The number of paths that name no file.
        first_unresolved: The first such path.
    """

    resolver: PathResolver
    versions: dict[str, FileVersion]
    unresolved_count: int = 0
    first_unresolved: str = ""


def list_resolvers(
    listing: FileListing, table: Location, image_root: str | None, base_url: str | None = None
) -> list[PathResolver]:
    """Return a resolver for `base_url`, or else for each possible base, the most likely first."""
    root = listing.get_root(table)
    bases = [table.parent]
    while bases[-1] != root:
        bases.append(bases[-1].parent)
    bases += (table.parent / name for name in ("images", "Images"))
    base_urls = [base_url] if base_url else [*filter(None, [image_root]), *map(str, bases)]
    allowed_roots = listing.get_allowed_roots([table.url], image_root)
    return [
        PathResolver(base_url=url, allowed_roots=allowed_roots, common_parent=listing.common_parent)
        for url in base_urls
    ]


def locate_paths(
    listing: FileListing, resolvers: Sequence[PathResolver], paths: Sequence[bytes]
) -> LocatedPaths:
    """Resolve `paths` with the first of `resolvers` that finds the most of a sample of them."""
    probed_paths = paths[:: len(paths) // MAX_PROBED_PATHS + 1]
    best_resolver = max(
        resolvers,
        key=lambda resolver: len(_resolve_paths(listing, resolver, probed_paths).versions),
    )
    return _resolve_paths(listing, best_resolver, dict.fromkeys(paths))


def _resolve_paths(
    listing: FileListing, resolver: PathResolver, paths: Iterable[bytes]
) -> LocatedPaths:
    versions, unresolved_count, first_unresolved = {}, 0, ""
    for path in map(os.fsdecode, paths):
        url = resolver.resolve(path)
        for variant in () if isinstance(url, Status) else get_unicode_variants(url):
            if version := listing.get_allowed_version(variant, resolver.allowed_roots):
                versions[variant] = version
                break
        else:
            if not path.startswith("data:"):
                unresolved_count, first_unresolved = unresolved_count + 1, first_unresolved or path
    return LocatedPaths(resolver, versions, unresolved_count, first_unresolved)
