"""Maps labels to class indices, and infers the classes of a dataset from its labels."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

MAX_CLASSES = 25_000
NO_CLASS = -1
# Accepts "3.0", because pandas converts an integer column with nulls to floats.
INTEGER_PATTERN = re.compile(r"([0-9]{1,18})(\.0*)?")
FRACTION_PATTERN = re.compile(r"-?\d*\.\d+(e-?\d+)?")
MISSING_LABEL_PATTERN = re.compile(r"|-\d+(\.0*)?|\W+|nan|null|none|n/a|<na>|unknown|unlabell?ed")
LIST_SEPARATOR_PATTERN = re.compile(r"""[,;|+\[\]{}]["' ]*|["' ]+(?=[,;|+\[\]{}])""")
MIN_REPEATED_FRACTION = 0.5  # of the labels, that equal another row's
MAX_MULTI_LABEL_FRACTION = 0.1  # of the distinct labels, that combine other labels


class NotClassLabelsError(ValueError):
    """The label column holds something other than one class per row."""


@dataclass(frozen=True)
class ClassList:
    """The classes that labels refer to.

    Attributes:
        names: The name of each class.
        ids: The index into `names`, by normalized id. If empty, a class's id is its index.
    """

    names: tuple[str, ...] = ()
    ids: Mapping[str, int] = field(default_factory=dict)

    def resolve_labels(
        self, labels: Sequence[str | None], label_names: Sequence[str | None]
    ) -> list[int]:
        """Map labels to class indices.

        Args:
            labels: Each is an id or a class name, ignoring case and underscores. A repeated name
                resolves to its first index.
            label_names: The name that each label's shard gives it, if any. It takes priority,
                because shards may number the same classes differently.

        Returns:
            One index per label, with `NO_CLASS` for a null or unknown label.
        """
        pairs = [*zip(labels, label_names, strict=True)]
        index_by_pair = {pair: self._resolve_label(*pair) for pair in {*pairs}}
        return [index_by_pair[pair] for pair in pairs]

    def _resolve_label(self, label: str | None, label_name: str | None) -> int:
        if label is None or not self.names:
            return NO_CLASS
        key = normalize_label(label)
        index = self._index_by_key.get(normalize_label(label_name or label))
        if index is None:
            index = self._index_by_key.get(key)
        if index is None and not self.ids and INTEGER_PATTERN.fullmatch(key):
            index = int(key)
        return index if index is not None and index < len(self.names) else NO_CLASS

    @cached_property
    def _index_by_key(self) -> dict[str, int]:
        indexed_names = reversed([*enumerate(self.names)])
        return {normalize_label(name): index for index, name in indexed_names} | dict(self.ids)


def normalize_label(label: str) -> str:
    """Return the form of a label, id or class name in which equal ones compare equal."""
    key = " ".join(label.replace("_", " ").casefold().split())
    return str(int(match[1])) if (match := INTEGER_PATTERN.fullmatch(key)) else key


def infer_classes(labels: Iterable[str | None], declared_names: Iterable[str]) -> ClassList:
    """Return the classes of a dataset that has no `--classes` file.

    Args:
        labels: The labels of a sample.
        declared_names: The class names in the shards' metadata. If there are any, they are the
            classes. Otherwise each distinct label is one, unless it marks a row as unlabeled.

    Raises:
        NotClassLabelsError: The labels are not classes. The message gives the cause.
    """
    declared_names = [*declared_names]
    name_by_key: dict[str, str] = {}
    key_counts: Counter[str] = Counter()
    for name in filter(None, declared_names or labels):
        if not MISSING_LABEL_PATTERN.fullmatch(key := normalize_label(name)):
            name_by_key.setdefault(key, name.strip())
            key_counts[key] += 1
    if not 2 <= len(name_by_key) <= MAX_CLASSES:
        raise NotClassLabelsError(f"they have {len(name_by_key):,} distinct values")
    if not declared_names:
        _validate_labels(key_counts)
    keys = [*name_by_key] if declared_names else sorted(name_by_key)
    ids = {key: index for index, key in enumerate(keys)}
    return ClassList(tuple(name_by_key[key] for key in keys), ids)


def _validate_labels(key_counts: Counter[str]) -> None:
    repeated_count = sum(count for count in key_counts.values() if count > 1)
    if repeated_count < MIN_REPEATED_FRACTION * key_counts.total():
        raise NotClassLabelsError("most of them occur only once in the sample")
    if 2 * sum(map(bool, map(FRACTION_PATTERN.fullmatch, key_counts))) >= len(key_counts):
        raise NotClassLabelsError("they are fractional numbers")
    items_by_key = {
        key: {*filter(None, map(str.strip, LIST_SEPARATOR_PATTERN.split(key)))}
        for key in key_counts
    }
    item_counts = Counter(item for items in items_by_key.values() for item in items)
    # The items of "tench, Tinca tinca" are synonyms, which no other label shares.
    combined_keys = [
        key
        for key, items in items_by_key.items()
        if (len(items) > 1 and any(item_counts[item] > 1 for item in items))
        or (" " in key and 2 * sum(word in key_counts for word in key.split()) > len(key.split()))
    ]
    if len(combined_keys) > MAX_MULTI_LABEL_FRACTION * len(key_counts):
        raise NotClassLabelsError(f"some list several classes, as {combined_keys[0][:80]!r} does")
