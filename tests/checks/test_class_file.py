"""Parsing of the `--classes` file."""

import pytest

from scanner import RefusedError
from scanner.checks.class_file import read_class_file
from scanner.checks.class_names import ClassList
from scanner.storage.location import Location

CLASS_NAMES = ("tench, Tinca tinca", "crème brûlée", "9 iron")


def parse_class_file(directory, contents, name="classes.txt"):
    path = directory / name
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return read_class_file(Location.parse(path))


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(CLASS_NAMES),
        "\ufeff" + "\r\n".join(CLASS_NAMES) + "\r\n\r\n",
        "\r".join(CLASS_NAMES),
        '"tench, Tinca tinca"\n crème\xa0brûlée\t\n9  iron \n',
        '["tench, Tinca tinca", "crème brûlée", "9 iron"]',
        'id,name\n0,"tench, Tinca tinca"\n1,crème brûlée\n2,9 iron',
    ],
)
def test_line_endings_bom_quotes_and_whitespace_are_normalized(tmp_path, text):
    assert parse_class_file(tmp_path, text) == ClassList(CLASS_NAMES)


@pytest.mark.parametrize(
    ("name", "text", "labels"),
    [
        ("a.txt", "1 cat\n2 no", ["1", "2.0"]),
        ("a.txt", "7: cat\n\n3: no", ["7", "03"]),
        ("a.txt", "cat\t1\nno\t0", ["1", "0"]),
        ("a.txt", "/m/01\tcat\n/m/02\tno", ["/m/01", "/m/02"]),
        ("a.txt", "n01440764 cat\nn01443537 no", ["n01440764", "n01443537"]),
        ("a.csv", 'Our classes;\n"Class name";ID\ncat;c\n;\nno;n', ["c", "N"]),
        ("a.csv", "id,label,count\n5,cat,10\n6,no,20", ["5", "6"]),
        ("a.csv", "LabelName,DisplayName\n/m/01,cat\n/m/02,no", ["/m/01", "/m/02"]),
        ("a.json", '{"cat": 1, "no": 0}', ["1", "0"]),
        ("a.json", '{"dim": 3, "id2label": {"1": "cat", "0": "no"}}', ["1", "0"]),
        ("a.json", '{"0": ["n01", "cat"], "1": ["n02", "no"]}', ["0", "n02"]),
        ("a.yaml", "path: data\nnames:\n  4: cat\n  2: no", ["4", "2"]),
    ],
)
def test_ids_resolve_to_their_names(tmp_path, name, text, labels):
    classes = parse_class_file(tmp_path, text, name)
    assert classes.names == ("cat", "no")
    assert classes.resolve_labels([*labels, "Cat", "9"], [None] * 4) == [0, 1, 0, -1]


@pytest.mark.parametrize(
    "text", ["5 dollars\n10 dollars", "cat\nlabel\ndog", "16:9\n4:3", "A4, 2012\nA6, 2012"]
)
def test_names_that_resemble_ids_or_headers_are_names(tmp_path, text):
    assert parse_class_file(tmp_path, text) == ClassList(tuple(text.splitlines()))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("cat\ndog".encode("utf-16"), "not UTF-8"),
        ("cat\ndog".encode("utf-16-le"), "control characters"),
        ("crème\ndog".encode("cp1252"), "not UTF-8"),
        ("", "from 2 to"),
        ("cat, dog, bird", "from 2 to"),
        ("cat\nCat", "from 2 to"),
        ("cat\n\ndog", "empty line 2"),
        ("Class name\ncat\ndog", "the header"),
        ("id,name\n0,cat\n1,dog, large", "does not match its header"),
        ("id\n1\n2", "no name column"),
        ("id,name\n0,cat\n,dog", "no id for 'dog'"),
        ('["cat", "dog"', "not valid JSON"),
        ('{"0": "cat", "1": "dog", "1": "cow"}', "repeats a key"),
        ('{"0": "cat", "1": null}', "no single name for the key '1'"),
        ("0: cat\n0: dog", "the id '0' to two classes"),
        ("0: cat\n1: dog\ncow", "not in 'cow'"),
        ("n01440764\nn01443537", "no names"),
    ],
)
def test_ambiguous_class_file_is_refused(tmp_path, contents, message):
    with pytest.raises(RefusedError, match=message):
        parse_class_file(tmp_path, contents)


def test_invalid_json_file_is_not_read_as_lines(tmp_path):
    with pytest.raises(RefusedError, match="not valid JSON"):
        parse_class_file(tmp_path, '// classes\n["cat", "dog"]', "classes.json")
