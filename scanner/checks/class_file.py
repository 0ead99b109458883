"""Parses the `--classes` file: a list of class names, or a mapping from ids to names."""

import csv
import io
import json
import re

import yaml

from scanner.checks.class_names import INTEGER_PATTERN, MAX_CLASSES, ClassList, normalize_label
from scanner.errors import RefusedError
from scanner.storage.location import Location

MAX_CLASS_FILE_BYTES = 10_000_000
CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0e-\x1f]")
CONTAINER_KEYS = ("id2label", "names", "classes", "labels")  # "names" is YOLO's
# The headers of a table's name column, in descending priority, and of its id columns.
NAME_HEADER_PATTERNS = (
    re.compile(r"((class|label|category|display) ?)?names?|description"),
    re.compile(r"class(es)?|labels?|category|categories"),
)
ID_HEADER_PATTERN = re.compile(
    r"((class|label|category) ?)?(id|index|idx|code|name)?|key|wnid|synset"
)
DELIMITERS = "\t;,"
NAME_EXPRESSION = r"(?P<name>(?=.*[^\W\d]).+?)"  # it has a letter, unlike the 9 of "16:9"
# The lines of a file without a header. The numbered forms hold ids only if these are consecutive,
# because "9 iron" and "Audi A4, 2012" are names.
ID_LINE_PATTERNS = (
    re.compile(rf"(?P<id>n\d{{8}}|\d+)\s*[\t,;:=]\s*{NAME_EXPRESSION}"),
    re.compile(rf"(?P<id>n\d{{8}})\s+{NAME_EXPRESSION}"),
    re.compile(rf"(?P<id>[^\t]+)\t+(?!.*\t){NAME_EXPRESSION}"),
)
NUMBERED_LINE_PATTERNS = (
    re.compile(rf"\W?(?P<id>\d{{1,9}})\W+{NAME_EXPRESSION}"),
    re.compile(r"(?P<name>.*[^\s,;:=])\s*[\t,;:=]\s*(?P<id>\d{1,9}),?"),
)

type ClassEntry = tuple[str, list[str]]  # a name and its ids


class _ClassFileError(ValueError):
    """The message completes a sentence whose subject is the file."""


def read_class_file(file: Location) -> ClassList:
    """Read the classes from text, CSV, JSON or YAML.

    Raises:
        RefusedError: The file is missing, too large or not UTF-8 text, or its layout is ambiguous.
    """
    try:
        text = _read_text(file)
        if file.name.lower().endswith((".yaml", ".yml")):
            # BaseLoader keeps every scalar a string, where YAML 1.1 reads "no" as false.
            return _build_class_list(_parse_document(yaml.load(text, yaml.BaseLoader)))
        if file.name.lower().endswith(".json") or text.lstrip().startswith(("[", "{")):
            document = json.loads(text, parse_int=str, object_pairs_hook=_build_json_object)
            return _build_class_list(_parse_document(document))
        return _build_class_list(_parse_table(text) or _parse_lines(text))
    except _ClassFileError as error:
        problem = str(error)
    except (json.JSONDecodeError, yaml.YAMLError, csv.Error, RecursionError) as error:
        problem = f"is not valid JSON, YAML or CSV: {' '.join(str(error).split())}"
    raise RefusedError(
        f"--classes {file} {problem}. Expected one class name per line, or a mapping from ids to "
        "names."
    )


def _read_text(file: Location) -> str:
    if file.get_entry_type() != "file":
        raise _ClassFileError("is not a file")
    if file.get_version().size > MAX_CLASS_FILE_BYTES:
        raise _ClassFileError(f"is larger than {MAX_CLASS_FILE_BYTES:,} bytes")
    try:
        text = file.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise _ClassFileError("is not UTF-8 text: save it as UTF-8") from error
    if CONTROL_CHARACTER_PATTERN.search(text):
        raise _ClassFileError("contains control characters: save it as plain text in UTF-8")
    return text


def _build_json_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise _ClassFileError("repeats a key in one object")
    return mapping


def _parse_document(document: object) -> list[ClassEntry]:
    if isinstance(document, dict):
        values = (document.get(key) for key in CONTAINER_KEYS)
        document = next((value for value in values if isinstance(value, list | dict)), document)
    if isinstance(document, list) and all(isinstance(name, str) for name in document):
        return [(name, []) for name in document]
    if not isinstance(document, dict):
        raise _ClassFileError("has neither a list of names nor a mapping")
    # Keras's imagenet_class_index.json has entries such as "0": ["n01440764", "tench"].
    rows = [
        [key, *(value if isinstance(value, list) and len(value) == 2 else [value])]
        for key, value in document.items()
    ]
    for row in rows:
        if not all(isinstance(cell, str) for cell in row):
            raise _ClassFileError(f"has no single name for the key {row[0]!r}")
    if all(INTEGER_PATTERN.fullmatch(row[-1]) for row in rows):  # as torchvision's class_to_idx
        return [(row[0], row[1:]) for row in rows]
    return [(row[-1], row[:-1]) for row in rows]


def _parse_table(text: str) -> list[ClassEntry] | None:
    """Return the rows of a table, or None if no line is a header with an id and a name column."""
    lines = text.splitlines()
    for line_index, line in enumerate(lines[:10]):  # a spreadsheet may have a title
        delimiter = max(DELIMITERS, key=line.count)
        headers = [normalize_label(cell.strip(' "')) for cell in line.split(delimiter)]
        name_indices = [
            index
            for pattern in NAME_HEADER_PATTERNS
            for index, header in enumerate(headers)
            if pattern.fullmatch(header)
        ]
        if not name_indices:
            continue
        # Open Images has both LabelName, which is an id, and DisplayName.
        name_index = next((i for i in name_indices if "display" in headers[i]), name_indices[0])
        id_indices = [
            index
            for index, header in enumerate(headers)
            if index != name_index and header and ID_HEADER_PATTERN.fullmatch(header)
        ]
        if not id_indices:
            if line_index == 0:
                raise _ClassFileError(
                    f"starts with the header {line!r}, which has no id column: remove that line, "
                    "or name the columns id and name"
                )
            continue
        body = io.StringIO("\n".join(lines[line_index + 1 :]))
        entries = []
        for row in csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True):
            if not "".join(row).strip():
                continue
            if len(row) <= max(name_index, *id_indices) or "".join(row[len(headers) :]).strip():
                raise _ClassFileError(f"has the row {row}, which does not match its header")
            entries.append((row[name_index], [row[index] for index in id_indices]))
        return entries
    return None


def _parse_lines(text: str) -> list[ClassEntry]:
    lines = [line.strip() for line in text.rstrip().splitlines()]
    nonblank_lines = [*filter(None, lines)]
    for pattern in (*ID_LINE_PATTERNS, *NUMBERED_LINE_PATTERNS):
        matches = [*filter(None, map(pattern.fullmatch, nonblank_lines))]
        if pattern in NUMBERED_LINE_PATTERNS:
            numbers = sorted(int(match["id"]) for match in matches)
            if numbers not in ([*range(start, start + len(numbers))] for start in (0, 1)):
                continue
        if len(matches) == len(nonblank_lines):
            return [(_unquote_field(match["name"]), [match["id"]]) for match in matches]
        if 2 * len(matches) > len(nonblank_lines):
            line = next(line for line in nonblank_lines if not pattern.fullmatch(line))
            raise _ClassFileError(f"has an id on most lines, but not in {line!r}")
    names = [*map(_unquote_field, lines)]
    if names and re.fullmatch(
        r"((class|label|category) ?)?id([,;\t].*)?", normalize_label(names[0])
    ):
        raise _ClassFileError(f"starts with the header {names[0]!r}, which has no name column")
    if "" in names:
        raise _ClassFileError(f"has an empty line {names.index('') + 1}, which would shift labels")
    return [(name, []) for name in names]


def _unquote_field(field: str) -> str:
    """Remove the quotes that a spreadsheet puts around a cell with a comma."""
    return field[1:-1].replace('""', '"').strip() if re.fullmatch('".*"', field) else field


def _build_class_list(entries: list[ClassEntry]) -> ClassList:
    names = tuple(" ".join(name.encode(errors="replace").decode().split()) for name, _ in entries)
    if len({*map(normalize_label, names)}) < 2 or len(names) > MAX_CLASSES:
        raise _ClassFileError(f"must list from 2 to {MAX_CLASSES:,} distinct classes")
    if "" in names:
        raise _ClassFileError(f"has no name in entry {names.index('') + 1}")
    if all(re.fullmatch(r"n\d{8}", name) for name in names):
        raise _ClassFileError(f"has ids such as {names[0]!r}, but no names")
    ids: dict[str, int] = {}
    for index, (name, class_ids) in enumerate(entries):
        for class_id in class_ids:
            if not (key := normalize_label(class_id.encode(errors="replace").decode())):
                raise _ClassFileError(f"has no id for {name!r}")
            if ids.setdefault(key, index) != index:
                raise _ClassFileError(f"gives the id {class_id!r} to two classes")
    is_positional = ids == {str(index): index for index in range(len(names))}
    return ClassList(names, {} if is_positional else ids)
