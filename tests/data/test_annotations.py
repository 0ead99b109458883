"""Tables of captions or labels that are matched with images in directories or archives."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import scanner
from benchmarks.layouts import build_tar, write_files
from scanner import RefusedError
from scanner.schema import Status
from scanner.storage.location import serialize_parquet
from tests.layouts import discover_dataset, read_dataset, read_samples
from tests.real_layouts import (
    build_coco_document,
    build_image_files,
    build_metadata_lines,
    build_zip,
)
from tests.support import REPOSITORY_ROOT, make_rows

ROWS = make_rows(range(12)).to_pylist()
PAIRS = sorted((row["image"], row["caption"]) for row in ROWS)


def read_pairs(data, **options):
    dataset, rows = read_dataset(data, **options)
    assert not dataset.describe_refusal()
    return sorted((row.image, row.caption) for row in rows)


def rename_rows(rows):
    """Give `rows` the IDs 0, 1 and so on, so that different images have the same names."""
    return [row | {"id": str(index)} for index, row in enumerate(rows)]


def test_tables_select_their_directories_by_name(tmp_path):
    for split, rows in (("train2017", rename_rows(ROWS[:6])), ("val2017", rename_rows(ROWS[6:]))):
        write_files(tmp_path, build_image_files(rows, f"{split}/"))
        write_files(tmp_path, {f"annotations/captions_{split}.json": build_coco_document(rows)})
    write_files(tmp_path, build_image_files(rename_rows(ROWS[3:]), "test2017/"))
    assert read_pairs(tmp_path) == PAIRS
    assert read_dataset(tmp_path)[0].warnings == [
        "Excluded 9 images that no row references, such as test2017/0.jpg."
    ]


def test_names_in_two_directories_are_refused_until_one_is_selected(tmp_path):
    rows = rename_rows(ROWS[:6])
    files = build_image_files(rows, "a/") | build_image_files(rename_rows(ROWS[6:]), "b/")
    write_files(tmp_path, files | {"captions.jsonl": build_metadata_lines(rows)})
    with pytest.raises(RefusedError, match=r"captions.jsonl: \d.jpg could be .*--image-root"):
        read_dataset(tmp_path)
    samples = read_samples(tmp_path, image_root=str(tmp_path / "a"))
    expected = [(f"a/{row['id']}.jpg", row["image"], row["caption"]) for row in rows]
    assert [sample for sample in samples if sample[2]] == expected


def test_one_table_spans_directories_and_archives(tmp_path):
    files = build_image_files(ROWS[:3], "cat/") | build_image_files(ROWS[3:6], "dog/")
    files["a.zip"] = build_zip(
        build_image_files(ROWS[6:9]) | {"extra.jpg": ROWS[0]["image"] + b"x"}
    )
    files["b.tar"] = build_tar(build_image_files(ROWS[9:11], "x/"))
    dataset, rows = read_dataset(
        write_files(tmp_path, files | {"metadata.jsonl": build_metadata_lines(ROWS)})
    )
    assert {row.caption: row.image for row in rows} == {
        row["caption"]: row["image"] for row in ROWS[:11]
    } | {ROWS[11]["caption"]: Status.NOT_FOUND}
    assert {shard.name: shard.row_count for shard in dataset.shards} == {
        "a.zip": 3,
        "b.tar": 2,
        "metadata.jsonl": 7,
    }
    assert dataset.warnings == [
        "Excluded 1 image of a.zip that no row references, such as extra.jpg."
    ]


@pytest.mark.parametrize("names", [("train", "test"), ("00000", "00001")])
def test_each_archive_uses_its_own_table(tmp_path, names):
    for name, rows in zip(names, (rename_rows(ROWS[:6]), rename_rows(ROWS[6:])), strict=True):
        members = build_image_files(rows) | {"metadata.jsonl": build_metadata_lines(rows)}
        write_files(tmp_path, {f"{name}.zip": build_zip(members)})
    assert read_pairs(tmp_path) == PAIRS


@pytest.mark.parametrize("in_archive", [False, True])
@pytest.mark.parametrize("name", ["images/{}.en.txt", "images/{}_caption.txt", "text/{}.json"])
def test_caption_files_with_other_names_are_paired(tmp_path, name, in_archive):
    files = build_image_files(ROWS, "images/")
    for row in ROWS:
        is_json = name.endswith("json")
        files[name.format(row["id"])] = (
            json.dumps({"text": row["caption"]}) if is_json else row["caption"]
        )
    assert (
        read_pairs(write_files(tmp_path, {"a.zip": build_zip(files)} if in_archive else files))
        == PAIRS
    )


def test_parquet_table_inside_an_archive_is_joined(tmp_path):
    images = build_image_files(ROWS)
    table = pa.table({"file_name": [*images], "text": [row["caption"] for row in ROWS]})
    archive = build_tar(images | {"metadata.parquet": serialize_parquet(table)})
    assert read_pairs(write_files(tmp_path, {"a.tar": archive})) == PAIRS


def test_growing_table_changes_only_the_archives_of_its_changed_rows(tmp_path):
    def get_fingerprints(rows):
        write_files(tmp_path / "data", {"metadata.jsonl": build_metadata_lines(rows)})
        shards = discover_dataset(tmp_path / "data", tmp_path / "out").shards
        return [shard.fingerprint for shard in shards]

    write_files(tmp_path / "data", {"a.tar": build_tar(build_image_files(ROWS[:6]))})
    (first,) = get_fingerprints(ROWS[:6])
    write_files(tmp_path / "data", {"b.tar": build_tar(build_image_files(ROWS[6:]))})
    assert (fingerprints := get_fingerprints(ROWS[::-1]))[0] == first
    edited = get_fingerprints([ROWS[0] | {"caption": "edited"}, *ROWS[1:]])
    assert (edited[0] != first, edited[1]) == (True, fingerprints[1])


def test_table_adds_captions_to_the_labels_of_an_archive(tmp_path):
    members = build_image_files(ROWS) | {f"{row['id']}.cls": "7" for row in ROWS}
    lines = "".join(f"{row['id']},{row['caption']},0.5\n" for row in ROWS)
    write_files(tmp_path, {"0.tar": build_tar(members), "0.csv": f"key,caption,score\n{lines}"})
    dataset, rows = read_dataset(tmp_path, keep=("score",))
    assert sorted((row.image, row.caption) for row in rows) == PAIRS
    assert ({row.label for row in rows}, str(dataset.shards[0].kept_types[0])) == ({"7"}, "double")


def test_image_column_of_a_table_does_not_hide_the_images_of_an_archive(tmp_path):
    lines = "".join(f"{row['id']}.jpg,other.jpg,{row['caption']}\n" for row in ROWS)
    files = {"images.zip": build_zip(build_image_files(ROWS)), "metadata.csv": f"a,b,text\n{lines}"}
    assert read_pairs(write_files(tmp_path, files), image="a") == PAIRS
    with pytest.raises(RefusedError, match="--image-column c: no shard has that column"):
        read_dataset(tmp_path, image="c")


def test_extracted_archive_is_not_read_twice(tmp_path):
    files = build_image_files(ROWS, "images/") | {"metadata.jsonl": build_metadata_lines(ROWS)}
    write_files(
        tmp_path, files | {"download.zip": build_zip(files), "code.zip": build_zip({"a.py": ""})}
    )
    assert read_pairs(tmp_path) == PAIRS
    assert not read_dataset(tmp_path)[0].read_errors


def test_coco_image_without_a_caption_and_caption_without_an_image_have_rows(tmp_path):
    document = json.loads(build_coco_document(ROWS[:3]))
    document["annotations"][0]["image_id"] = 99
    write_files(tmp_path, build_image_files(ROWS[:3]) | {"captions.json": json.dumps(document)})
    assert [sample[1:] for sample in read_samples(tmp_path)[2:]] == [
        (ROWS[2]["image"], None),
        (Status.MISSING, ROWS[2]["caption"]),
    ]


def build_documented_layouts():
    karpathy = [
        {"filepath": "val2014", "filename": f"{row['id']}.jpg", "split": "test", "imgid": 1}
        | {"sentences": [{"raw": row["caption"], "tokens": ["a"], "sentid": index}]}
        for index, row in enumerate(ROWS)
    ]
    kohya = {f"val2014/{row['id']}.jpg": {"caption": row["caption"], "tags": "a"} for row in ROWS}
    fiftyone = [{"filepath": f"val2014/{r['id']}.jpg", "caption": r["caption"]} for r in ROWS]
    return {
        "dataset_coco.json": json.dumps({"images": karpathy, "dataset": "coco"}),
        "meta_cap.json": json.dumps(kohya),
        "samples.json": json.dumps({"samples": fiftyone}),
        "pairs.tsv": "".join(f"{row['id']}.jpg\t{row['caption']}\n" for row in ROWS),
    }


@pytest.mark.parametrize("in_archive", [False, True])
@pytest.mark.parametrize(
    ("name", "content"), build_documented_layouts().items(), ids=lambda value: value[:8]
)
def test_documented_query_reads_a_refused_layout(tmp_path, name, content, in_archive):
    images = build_image_files(ROWS, "val2014/")
    write_files(
        tmp_path, {name: content} | ({"a.zip": build_zip(images)} if in_archive else images)
    )
    assert re.match(
        f"{name} appears to hold.*--metadata-sql", read_dataset(tmp_path)[0].describe_refusal()
    )
    text = (REPOSITORY_ROOT / "docs/inputs.md").read_text()
    (sql,) = [sql for sql in re.findall(r"```sql\n(.*?)```", text, re.DOTALL) if f"'{name}'" in sql]
    assert read_pairs(tmp_path, metadata_sql=sql) == PAIRS


def test_query_reads_a_file_outside_data_by_its_absolute_path(tmp_path):
    data = write_files(
        tmp_path / "data [1]", build_image_files(ROWS) | {"a.jsonl": build_metadata_lines(ROWS)}
    )
    write_files(tmp_path, {"labels.csv": "file_name,label\nid3.jpg,it's\n"})
    sql = f"FROM read_json(['./*.jsonl']) JOIN '{tmp_path}/labels.csv' USING (file_name); -- done"
    (row,) = read_dataset(data, metadata_sql=sql)[1]
    assert (row.image, row.caption, row.label) == (ROWS[3]["image"], ROWS[3]["caption"], "it's")
    assert read_pairs(data, metadata_sql="none") == PAIRS


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELEC 1", "is invalid: syntax error"),
        ("COPY (SELECT 1) TO 'a.csv'", "is invalid"),
        ("SELECT 1; SELECT 2", "one SELECT statement"),
        ("FROM 'absent.csv'", "absent.csv, which matches no file in DATA"),
        ("SELECT nope FROM 'a.jsonl'", "failed: .*nope"),
        ("SELECT text FROM 'a.jsonl'", "returns no image paths"),
        ("FROM read_text('{directory}' || '/private.txt')", "failed: Permission"),
    ],
)
def test_invalid_query_is_refused(tmp_path, sql, message):
    data = write_files(
        tmp_path / "data", build_image_files(ROWS) | {"a.jsonl": build_metadata_lines(ROWS)}
    )
    write_files(tmp_path, {"private.txt": "secret"})
    with pytest.raises(RefusedError, match=message):
        read_dataset(data, metadata_sql=sql.format(directory=tmp_path))


def test_run_stores_its_query_and_exports_its_columns(tmp_path, reference):
    data = write_files(
        tmp_path / "data", build_image_files(ROWS) | {"a.jsonl": build_metadata_lines(ROWS)}
    )
    sql = "SELECT file_name, upper(text) AS caption, 7 AS rating FROM 'a.jsonl'"
    sql += " WHERE file_name < 'id2'"
    scanner.scan(data, tmp_path / "run", reference=reference, metadata_sql=sql, duplicates=False)
    write_files(data, {"a.jsonl": build_metadata_lines(ROWS[:2] + ROWS[3:])})
    assert scanner.scan(data, tmp_path / "run").scanned_rows == 0, "the edited row is not selected"
    scanner.export(tmp_path / "run", tmp_path / "out", where="true")
    assert pq.read_table(tmp_path / "out", columns=["image", "caption", "rating"]).to_pylist() == [
        {"image": ROWS[index]["image"], "caption": ROWS[index]["caption"].upper(), "rating": 7}
        for index in (0, 1, 10, 11)
    ]


def test_ids_of_captions_are_not_matched_with_the_image_of_a_readme(tmp_path):
    captions = {"id": [*range(50)], "caption": ["a cat"] * 50}
    dataset = read_dataset(
        write_files(tmp_path, {"a.parquet": captions, "1.png": ROWS[0]["image"]})
    )[0]
    assert [(shard.row_count, shard.expects_image) for shard in dataset.shards] == [(50, False)]


def test_unreadable_text_file_does_not_affect_its_numbered_archive(tmp_path):
    members = build_image_files(ROWS) | {"info.csv": b"\xff"}
    dataset, rows = read_dataset(
        write_files(tmp_path, {"0.tar": build_tar(members), "0.json": "{"})
    )
    assert (len(rows), dataset.read_errors) == (len(ROWS), {})
