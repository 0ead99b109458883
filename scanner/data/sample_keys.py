"""Decides, from names alone, to which sample and column each file of a shard belongs."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from scanner.data.column_roles import infer_role
from scanner.data.file_types import FileType, infer_file_type, split_extension

NON_SAMPLE_FILE_PATTERN = re.compile(
    r"(.*/)?(readme|licen[cs]e|notice|classes|labels|__\w+__)", re.IGNORECASE
)
_CAPTION_SUFFIX_PATTERN = re.compile(r"(.+?)(?:\.(\w*[a-zA-Z]\w*)|[-_](caption\d*))")
_MASK_PATTERN = re.compile(r"(.+)[-_](masklabel|condlabel|mask)")


class SampleKey(NamedTuple):
    """A file's sample, which is the name of its image without an extension, and its column."""

    key: str
    column: str


def get_sample_key(name: str) -> str:
    """Return the sample key of a sidecar file, which is `a` for both `a.txt` and `a.jpg.txt`."""
    stem = split_extension(name)[0]
    return split_extension(stem)[0] if infer_file_type(stem) is FileType.IMAGE else stem


def assign_sample_keys(
    image_names: Collection[str], other_names: Collection[str], *, in_archive: bool
) -> dict[str, SampleKey]:
    """Assign each file to a sample.

    Args:
        image_names: The paths of the images.
        other_names: The paths of the other files.
        in_archive: Whether to apply WebDataset's convention, in which a key ends at the first dot.

    Returns:
        An entry for each name. Its column is its extension, preceded by what else distinguishes
        it: `a.mask.png` and `a-mask.png` are in `mask.png`, `a.en.txt` is in `en.txt`, and
        `captions/a.txt` is in `captions.txt`.
    """
    keys = {name: SampleKey(*split_extension(name)) for name in image_names}
    image_keys = {key for key, _ in keys.values()}
    for name in other_names:
        keys[name] = SampleKey(get_sample_key(name), split_extension(name)[1])
    unpaired_names = [
        name
        for name in other_names
        if keys[name].key not in image_keys
        and infer_file_type(name) in (FileType.TEXT, FileType.JSON)
    ]
    keys |= _pair_caption_directories(unpaired_names, image_keys)
    for name in unpaired_names:
        match = _CAPTION_SUFFIX_PATTERN.fullmatch(keys[name].key)
        if match and match[1] in image_keys and keys[name].column != "json":
            keys[name] = SampleKey(match[1], f"{match[2] or match[3]}.{keys[name].column}".lower())
    sidecar_keys = {keys[name].key for name in other_names}
    for key, name in (
        (keys[name].key, name) for name in image_names if "mask" in name or "condl" in name
    ):
        match = _MASK_PATTERN.fullmatch(key)
        if (
            match
            and key not in sidecar_keys
            and match[1] in image_keys
            and match[1] in sidecar_keys
        ):
            keys[name] = SampleKey(match[1], f"{match[2]}.{keys[name].column}")
    if in_archive:
        keys |= dict(_split_at_first_dot(keys, image_keys, sidecar_keys))
    return keys


def _pair_caption_directories(
    text_names: Iterable[str], image_keys: Collection[str]
) -> dict[str, SampleKey]:
    """Pair `captions/a.txt` with `images/a.jpg` or `a.jpg`, also in parallel subdirectories."""
    directories_by_depth: dict[int, dict[str, list[str]]] = {}
    keys = {}
    for name in text_names:
        parts = get_sample_key(name).split("/")
        depths = [depth for depth, part in enumerate(parts[:-1]) if _has_role(part, "caption")]
        if not depths:
            continue
        if (depth := depths[-1]) not in directories_by_depth:
            directories_by_depth[depth] = _group_by_other_components(image_keys, depth)
        key = "/".join(parts[:depth] + parts[depth + 1 :])
        if key not in image_keys:
            directories = directories_by_depth[depth].get(key, [])
            if len(directories) > 1:
                directories = [part for part in directories if _has_role(part, "image")]
            if len(directories) != 1:
                continue
            key = "/".join([*parts[:depth], *directories, *parts[depth + 1 :]])
        extension = split_extension(name)[1]
        keys[name] = SampleKey(
            key, "json" if extension == "json" else f"{parts[depth]}.{extension}"
        )
    return keys


def _has_role(directory_name: str, role: str) -> bool:
    return role in (infer_role(directory_name), infer_role(directory_name.removesuffix("s")))


def _group_by_other_components(paths: Iterable[str], depth: int) -> dict[str, list[str]]:
    """Return the directory names at `depth`, by the rest of their paths."""
    directories = defaultdict(list)
    for path in paths:
        if len(parts := path.split("/")) > depth + 1:
            directories["/".join(parts[:depth] + parts[depth + 1 :])].append(parts[depth])
    return directories


def _split_at_first_dot(
    keys: dict[str, SampleKey],
    image_keys: set[str],
    sidecar_keys: set[str],
) -> Iterator[tuple[str, SampleKey]]:
    """Yield the files whose infix is a column, as in `001.caption1.txt` or `001.mask.png`.

    A plain archive has dots in its keys too, as in `cat.1.jpg`. So an infix is a column only if
    that joins a file to its missing counterpart, or if it is a word that most samples have.
    """
    paired_keys = image_keys & sidecar_keys
    splits = {key: _split_infix(key) for key in image_keys | sidecar_keys}
    if not any(infix for _, infix in splits.values()):
        return
    base_count = len({base for base, _ in splits.values()})
    use_counts = Counter(infix for _, infix in splits.values() if infix)
    common_infixes = {infix for infix, count in use_counts.items() if 2 * count > base_count}
    if len(common_infixes) > max(base_count, 2):
        common_infixes = set()

    def find_bases(candidate_keys: set[str]) -> set[str]:
        return {
            splits[key][0] for key in candidate_keys if key not in paired_keys or not splits[key][1]
        }

    joined_bases = find_bases(image_keys) & find_bases(sidecar_keys)
    for name, (key, column) in keys.items():
        base, infix = splits[key]
        if infix and (
            (infix in common_infixes and infix[-1].isalpha())
            or (key not in paired_keys and base in joined_bases)
        ):
            yield name, SampleKey(base, f"{infix}.{column}")


def _split_infix(stem: str) -> tuple[str, str]:
    dot_index = stem.find(".", stem.rfind("/") + 1)
    return (stem, "") if dot_index < 0 else (stem[:dot_index], stem[dot_index + 1 :].lower())
