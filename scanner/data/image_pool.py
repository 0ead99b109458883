"""Finds the images, in directories or archives, that a table names by the end of their paths."""

import re
import threading
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from scanner.data.errors import AmbiguousColumnError
from scanner.data.file_types import escape_path, get_file_name, split_extension

MIN_MENTIONED_STEM_LENGTH = 6  # a shorter one, such as `12`, occurs in any file by chance

_WORD_PATTERN = re.compile(r"[^\W\d_]+|\d+")
_CELL_PATTERN = re.compile(r'[^"\',;|\t\r\n#<>\[\]{}]+')


class ImageFile(NamedTuple):
    """An image that a table may describe.

    Attributes:
        url: For a member of an archive, the URL that it would have in a directory named like it.
        size: The size in bytes.
        archive_url: The archive, if it is in one.
        row: Its row in that archive's shard.
    """

    url: str
    size: int
    archive_url: str | None = None
    row: int = 0


class ImagePool:
    """A set of images, which is indexed on demand. It is thread-safe."""

    def __init__(self, images: Sequence[ImageFile]) -> None:
        self.images = images
        self._images_by_suffix: dict[int, dict[str, list[ImageFile]]] = {}  # by component count
        self._lock = threading.Lock()

    def match_names(
        self, names: Iterable[str], table_url: str, base_url: str | None
    ) -> dict[str, ImageFile]:
        """Find the image whose path ends with each name, with or without its extension.

        Names may be spread over several directories. Of those that share a name, only one is used:
        `base_url`, or else the one that is named most like the table, as `val2017` is like
        `captions_val2017.json`.

        Args:
            names: The table's distinct paths or keys.
            table_url: The table.
            base_url: The directory in which the names are expected, if any.

        Returns:
            The image of each name that has one.

        Raises:
            AmbiguousColumnError: Different files match the same names equally well.
        """
        groups: dict[tuple[str, str], dict[str, ImageFile]] = defaultdict(dict)
        for name in names:
            suffix = _normalize_path(name).removeprefix("./").lstrip("/")
            depth = suffix.count("/") + 1
            for image in self._get_index(depth).get(suffix, ()):
                directory, *_, file_name = image.url.rsplit("/", depth)
                omitted_part = _normalize_path(file_name)[len(get_file_name(suffix)) :]
                groups[directory, omitted_part.lower()][name] = image
        table_words = {*_WORD_PATTERN.findall(split_extension(table_url)[0].lower())}
        ranks = {
            key: (key[0] == base_url, len(table_words & {*_WORD_PATTERN.findall(key[0].lower())}))
            for key in groups
        }
        owners: dict[str, tuple[str, str]] = {}
        for key in sorted(
            groups, key=lambda key: (ranks[key], len(groups[key]), -len(key[0])), reverse=True
        ):
            group = groups[key]
            if not (shared_names := [name for name in group if name in owners]):
                owners |= dict.fromkeys(group, key)
            for name in shared_names:
                owner = groups[owners[name]]
                is_rival = ranks[key] == ranks[owners[name]] and 2 * len(group) >= len(owner)
                if is_rival and group[name].size != owner[name].size:
                    raise AmbiguousColumnError(
                        f"{escape_path(name)} could be {escape_path(owner[name].url)} or "
                        f"{escape_path(group[name].url)}. Select the directory with --image-root, "
                        "or build the paths with --metadata-sql."
                    )
        return {name: groups[key][name] for name, key in owners.items()}

    def find_mentions(self, text: str) -> set[ImageFile]:
        """Return the images whose file names occur in `text`."""
        cells = [cell.strip() for cell in _CELL_PATTERN.findall(_normalize_path(text))]
        names = {get_file_name(name) for cell in cells for name in (cell, *cell.split())}
        index = self._get_index(1)
        return {
            image
            for name in names
            for image in index.get(name, ())
            if len(name) >= MIN_MENTIONED_STEM_LENGTH or image.url.endswith(f"/{name}")
        }

    def _get_index(self, depth: int) -> dict[str, list[ImageFile]]:
        with self._lock:
            if depth not in self._images_by_suffix:
                index = self._images_by_suffix[depth] = defaultdict(list)
                for image in self.images:
                    *directories, name = _normalize_path(image.url).rsplit("/", depth)[1:]
                    for variant in {name, split_extension(name)[0], name.partition(".")[0]}:
                        index["/".join([*directories, variant])].append(image)
            return self._images_by_suffix[depth]


def _normalize_path(path: str) -> str:
    return unicodedata.normalize("NFC", path.strip().replace("\\", "/"))
