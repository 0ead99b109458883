"""CSV and JSON metadata files, in the dialects that common tools write."""

import json

import pytest

from benchmarks.layouts import write_files
from scanner.data.reader import ShardReader
from scanner.schema import Status
from tests.layouts import discover_dataset, read_dataset, read_samples
from tests.support import encode_image, make_image

IMAGE_A, IMAGE_B = (encode_image(make_image(seed)) for seed in range(2))
IMAGES = {"x/a.jpg": IMAGE_A, "x/b.jpg": IMAGE_B}
EXPECTED_SAMPLES = [("x/a.jpg", IMAGE_A, 'a "café", lit'), ("x/b.jpg", IMAGE_B, "NA")]
CSV = 'file_name,caption\nx/a.jpg,"a ""café"", lit"\nx/b.jpg,NA\n'
RECORDS = [{"file_name": name, "text": caption} for name, _, caption in EXPECTED_SAMPLES]
JSONL = "".join(f"{json.dumps(record, ensure_ascii=False)}\n" for record in RECORDS)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("Metadata.CSV", CSV.replace("\n", "\r").rstrip()),
        ("metadata.csv", 'sep=;\nFile Name;Caption\nx\\a.jpg;"a ""café"", lit"\n.\\x\\b.jpg;NA'),
        ("metadata.csv", f"Images,\nExported on Monday\n,\n{CSV},\n\n"),
        ("metadata.csv", ',file_name, caption,,\n0, x/a.jpg , "a ""café"", lit",,\n1,x/b.jpg,NA'),
        ("metadata.csv", CSV.replace("x/b", "\ufefffile_name,caption\nx/b")),
        ("metadata.tsv", 'caption\timage\na "café", lit\tx/a.jpg\nNA\tx/b.jpg\n'),
        ("captions.csv", CSV),
        ("captions.txt", f"Exported on Monday\n{CSV}"),
        ("metadata.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n\r\n")),
        ("metadata.jsonl", json.dumps(RECORDS, indent=2)),
        ("metadata.jsonl", "\n".join(json.dumps(record, indent=2) for record in RECORDS)),
        ("metadata.jsonl", JSONL.replace('"NA"', '["NA", "b"]')),
        ("metadata.json", json.dumps(RECORDS)),
    ],
)
def test_every_dialect_gives_the_same_samples(tmp_path, name, text):
    assert read_samples(write_files(tmp_path, IMAGES | {name: text})) == EXPECTED_SAMPLES
    assert not read_dataset(tmp_path)[0].read_errors


@pytest.mark.parametrize(
    ("name", "content", "expected_error"),
    [
        ("metadata.csv", CSV.encode("cp1252"), "line 2 is not UTF-8"),
        ("metadata.jsonl", JSONL.encode("utf-16"), "UTF-16"),
        ("metadata.csv", CSV.encode("utf-16-le"), "UTF-16"),
        ("metadata.csv", CSV.partition("\n")[2], "no header"),
        ("metadata.csv", CSV.replace('lit"', "lit"), "line 2 has an unbalanced quote"),
        ("metadata.csv", "number,caption\n1,a cat\n", "no column holds an image or a path"),
        ("metadata.jsonl", json.dumps(RECORDS, indent=2)[:-9], "line 8 is not valid JSON"),
        ("metadata.json", "", "the file is empty"),
    ],
)
def test_unreadable_file_has_an_error_message(tmp_path, name, content, expected_error):
    dataset, rows = read_dataset(write_files(tmp_path, IMAGES | {name: content}))
    assert expected_error in dataset.unreadable_shards[name]
    assert not rows, "its images must not become an uncaptioned shard"


@pytest.mark.parametrize(
    ("name", "text", "expected_error"),
    [
        ("metadata.csv", f"{CSV}x/a.jpg,red, green\n", "line 4 has more cells"),
        ("metadata.jsonl", JSONL + '{"file_name": "x/a.j', "line 3 is not valid JSON"),
        ("metadata.jsonl", JSONL + "null\n", "entry 3 is not a JSON object"),
    ],
)
def test_invalid_line_affects_only_its_row(tmp_path, name, text, expected_error):
    dataset, rows = read_dataset(write_files(tmp_path, IMAGES | {name: text}))
    assert [row.image for row in rows] == [IMAGE_A, IMAGE_B, Status.UNREADABLE]
    assert expected_error in dataset.read_errors[name]


def test_json_values_of_any_type_are_converted_to_text(tmp_path):
    lines = [
        '{"id": 18446744073709551616, "file_name": "x/a.jpg", "text": "cut \\ud83d\u2028"}',
        '{"id": "b", "file_name": "x/b.jpg", "text": NaN}',
        '{"file_name": "x/b.jpg", "text": 1984}',
    ]
    assert read_samples(write_files(tmp_path, IMAGES | {"metadata.jsonl": "\n".join(lines)})) == [
        ("18446744073709551616", IMAGE_A, "cut \\ud83d\u2028"),
        ("b", IMAGE_B, None),
        ("x/b.jpg", IMAGE_B, "1984"),
    ]


def test_kept_csv_column_is_numeric_unless_it_has_leading_zeros(tmp_path):
    text = "id,file_name,n,x,zip\n007,x/a.jpg,1,0.5,01234\n1.50,x/b.jpg,,2,5\n"
    data = write_files(tmp_path / "data", IMAGES | {"metadata.csv": text})
    (shard,) = discover_dataset(data, tmp_path / "out", keep=("n", "x", "zip")).shards
    columns, _ = ShardReader().read_kept_columns(shard, range(2))
    assert [column.to_pylist() for column in columns] == [[1, None], [0.5, 2.0], ["01234", "5"]]
    assert [row.id for row in read_dataset(data)[1]] == ["007", "1.50"]


@pytest.mark.parametrize("csv_path", ["lists/a.csv", "x/a.csv"])
def test_paths_may_be_relative_to_an_ancestor_directory(tmp_path, csv_path):
    assert read_samples(write_files(tmp_path, IMAGES | {csv_path: CSV})) == EXPECTED_SAMPLES


@pytest.mark.parametrize("delimiter", "\t|")
def test_stray_quotes_in_an_unquoted_file_lose_no_row(tmp_path, delimiter):
    captions = ['"A cat', "a dog", 'a print, 12"', '"quoted" start']
    lines = [f"file_name{delimiter}caption", *(f"x/a.jpg{delimiter}{text}" for text in captions)]
    for count in (3, 4):
        write_files(tmp_path, IMAGES | {"metadata.tsv": "\n".join(lines[: count + 1])})
        assert [caption for _, _, caption in read_samples(tmp_path)] == captions[:count]


def test_stray_quotes_in_a_csv_are_reported_but_multiline_cells_are_read(tmp_path):
    write_files(tmp_path, IMAGES | {"metadata.csv": 'file_name,caption\nx/a.jpg,"A\nx/b.jpg,12"\n'})
    assert "includes the rows after it" in read_dataset(tmp_path)[0].read_errors["metadata.csv"]
    for delimiter in ",\t":
        text = 'file_name;caption\nx/a.jpg;"red, green\nblue, black"\n'.replace(";", delimiter)
        samples = read_samples(write_files(tmp_path, {"metadata.csv": text}))
        assert samples == [("x/a.jpg", IMAGE_A, "red, green\nblue, black")]
