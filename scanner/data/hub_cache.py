"""A data set's directory in Hugging Face's cache, which has each file once per revision."""

import re
from collections import defaultdict
from collections.abc import Collection

from scanner.errors import RefusedError
from scanner.storage.location import Location

_REPOSITORY_PATTERN = re.compile(r"(.*/datasets--[^/]+)/(blobs|refs|snapshots)/([^/]+)")
_SHARED_BLOB_PATTERN = re.compile(r"/blobs/[0-9a-f]{2}/")


def select_snapshot_files(root: Location, names: Collection[str]) -> Collection[str]:
    """Return the `names` of files under `root`, without the blobs and the other revisions.

    Raises:
        RefusedError: A repository has several revisions, and none is that of `refs/main`.
    """
    prefix = (root / "").url
    if "/datasets--" not in prefix and not any("datasets--" in name for name in names):
        return names
    matches = {name: _REPOSITORY_PATTERN.match(prefix + name) for name in names}
    revisions = defaultdict(set)
    for match in filter(None, matches.values()):
        if match[2] == "snapshots":
            revisions[match[1]].add(match[3])
    for url, repository_revisions in revisions.items():
        if len(repository_revisions) > 1:
            reference = Location(url) / "refs/main"
            main_revision = reference.read_bytes().decode().strip() if reference.exists() else None
            repository_revisions &= {main_revision}
        if not repository_revisions:
            raise RefusedError(
                f"{url} has several revisions, and none is main. Pass one of its snapshots as DATA."
            )
    return [
        name
        for name, match in matches.items()
        if (
            match[2] == "snapshots" and match[3] in revisions[match[1]]
            if match
            else not _SHARED_BLOB_PATTERN.search(f"/{name}")
        )
    ]
