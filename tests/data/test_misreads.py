"""Input that would be misread is refused, with a file's name and the option that settles it."""

import json
import re

import pytest

import scanner
from benchmarks.layouts import build_tar, write_files
from tests.layouts import read_dataset
from tests.real_layouts import build_image_files, build_metadata_lines, build_zip
from tests.support import make_rows

ROWS = [
    row | {"caption": f"a photo of {row['caption']}"} for row in make_rows(range(24)).to_pylist()
]
IMAGES = build_image_files(ROWS, "images/")


def build_lines(template, header=""):
    return header + "".join(template.format(**row) + "\n" for row in ROWS)


def build_files(name_template, content_template):
    return {name_template.format(**row): content_template.format(**row) for row in ROWS}


CAPTION_FILES = build_files("images/{id}.txt", "{caption}")
DETECTIONS = {
    "images": [{"id": index, "file_name": f"{row['id']}.jpg"} for index, row in enumerate(ROWS)],
    "annotations": [{"image_id": 0, "bbox": [1, 2, 3, 4]}],
}
UNREAD_FILES = {
    "unknown column": (
        {"a.csv": build_lines("{id}.jpg,{caption}", "file,blip\n")},
        "a.csv.*--caption-column",
        {"caption": "blip"},
    ),
    "unknown extension": (
        build_files("images/{id}.tags", "{caption}"),
        "--caption-column tags",
        {"caption": "tags"},
    ),
    "unknown field": (
        build_files("images/{id}.json", '{{"blip": "{caption}"}}'),
        "--caption-column FIELD",
        {"caption": "blip"},
    ),
    "no header": (
        {"list.txt": build_lines("images/{id}.jpg 3")},
        "list.txt.*labels",
        {"label": "folder"},
    ),
    "yolo": (
        build_files("labels/{id}.txt", "0 0.5 0.5 0.1 0.1"),
        r"labels/id\d+.txt, like 23",
        {"caption": "none"},
    ),
    "detections": ({"instances.json": json.dumps(DETECTIONS)}, "instances.json", {"label": "none"}),
    "captions in order": (
        {"captions.txt": build_lines("{caption}")},
        "captions.txt",
        {"caption": "none"},
    ),
    "empty": ({"captions.json": ""}, "captions.json", {"caption": "none"}),
    "binary": ({"captions.pkl": b"\x80\0"}, "captions.pkl", {"caption": "none"}),
    "other encoding": (
        {"a.csv": build_lines("{id}.jpg,{caption}", "file,text\n").encode("utf-16")},
        "a.csv.*UTF-16",
        {"caption": "none"},
    ),
    "other keys": (
        {"a.jsonl": build_lines('{{"uid": "x{id}", "text": "{caption}"}}')},
        "a.jsonl.*--id-column",
        {"caption": "none"},
    ),
}


@pytest.mark.parametrize("in_archive", [False, True])
@pytest.mark.parametrize(("files", "message", "options"), UNREAD_FILES.values(), ids=UNREAD_FILES)
def test_unread_annotations_are_refused_until_an_option_settles_them(
    tmp_path, files, message, options, in_archive
):
    write_files(tmp_path, {"a.zip": build_zip(IMAGES | files)} if in_archive else IMAGES | files)
    assert re.search(message, read_dataset(tmp_path)[0].describe_refusal())
    dataset, rows = read_dataset(tmp_path, **options)
    assert (dataset.describe_refusal(), len(rows)) == (None, len(ROWS))
    assert all(row.caption for row in rows) == (options.get("caption", "none") != "none")


@pytest.mark.parametrize("in_archive", [False, True])
@pytest.mark.parametrize(
    "files",
    [
        {
            "README.md": "Captions for id1.jpg, id2.jpg and id3.jpg",
            "LICENSE.txt": "Use it as you like",
        },
        {
            "train.txt": build_lines("images/{id}.jpg"),
            "urls.txt": build_lines("https://a.example/{id}.jpg"),
        },
        {"md5sums.txt": build_lines("0" * 32 + "  images/{id}.jpg")},
        {"sizes.csv": build_lines("{id}.jpg,640,480", "file_name,width,height\n")},
        {"dataset_info.json": '{"description": "Some photos of some things", "splits": {"a": 1}}'},
        build_files("images/{id}.json", '{{"width": 3}}') | build_files("images/{id}.npy", "\0"),
        build_files("images/{id}.xmp", "<x:xmpmeta a b c>"),
        CAPTION_FILES
        | {"old.jsonl": build_metadata_lines(ROWS), "instances.json": json.dumps(DETECTIONS)},
        {"flagged.csv": "id,reasons,caption\nimages/id1.jpg,[a],\nimages/id2.jpg,[b],\n"},
        {"features.h5": b"\0"},
    ],
)
def test_other_files_refuse_nothing(tmp_path, files, in_archive):
    write_files(tmp_path, {"a.tar": build_tar(IMAGES | files)} if in_archive else IMAGES | files)
    dataset, rows = read_dataset(tmp_path)
    assert (dataset.describe_refusal(), dataset.read_errors) == (None, {})
    assert [isinstance(row.image, bytes) for row in rows] == [True] * len(ROWS)


def test_captions_beside_a_table_of_images_are_refused(tmp_path):
    files = {
        "a.parquet": {"image": [*IMAGES.values()]},
        "b.csv": build_lines("{id},{caption}", "id,text\n"),
    }
    assert (
        "b.csv appears to hold" in read_dataset(write_files(tmp_path, files))[0].describe_refusal()
    )


def test_labels_beside_other_captions_are_refused(tmp_path):
    labels = {"labels.csv": build_lines("{id},cat", "image_id,label\n")}
    write_files(tmp_path, IMAGES | CAPTION_FILES | labels)
    assert re.match(
        "labels.csv has labels.*--label-column none", read_dataset(tmp_path)[0].describe_refusal()
    )
    assert not read_dataset(tmp_path, label="none")[0].describe_refusal()


def test_two_tables_of_the_same_images_are_refused_until_one_is_named(tmp_path):
    write_files(
        tmp_path, IMAGES | dict.fromkeys(["v1.jsonl", "v2.jsonl"], build_metadata_lines(ROWS))
    )
    assert "v1.jsonl and v2.jsonl describe the same" in read_dataset(tmp_path)[0].describe_refusal()
    dataset = read_dataset([tmp_path, tmp_path / "v2.jsonl"])[0]
    assert (dataset.describe_refusal(), dataset.shard_names) == (None, {"v2.jsonl"})


def test_mostly_missing_images_are_refused_until_confirmed(tmp_path):
    data = write_files(tmp_path / "data", {"metadata.jsonl": build_metadata_lines(ROWS)})
    refusal = read_dataset(data, image="file_name")[0].describe_refusal()
    assert re.match(
        "metadata.jsonl: no image was found for 24 of its 24 paths.*--image-root", refusal
    )
    write_files(data, build_image_files(ROWS[:11]))
    assert "confirm with --image-column file_name" in read_dataset(data)[0].describe_refusal()
    assert not read_dataset(data, image="file_name")[0].describe_refusal()
    assert not read_dataset(write_files(data, build_image_files(ROWS[:12])))[0].describe_refusal()


def test_urls_are_refused_without_their_signatures(tmp_path):
    lines = build_lines(
        "https://a.example/{id}.jpg?X-Amz-Signature=hunter2,{caption}", "image,text\n"
    )
    refusal = read_dataset(write_files(tmp_path, {"a.csv": lines}))[0].describe_refusal()
    assert ("--image-column none" in refusal, "hunter2" in refusal) == (True, False)
    assert not read_dataset(tmp_path, image="none")[0].describe_refusal()


def test_links_that_leave_data_are_reported_and_refuse_nothing(tmp_path):
    write_files(tmp_path, IMAGES | {"captions.jsonl": build_metadata_lines(ROWS)})
    data = write_files(tmp_path / "data", {"metadata.jsonl": build_metadata_lines(ROWS)})
    for name in (*IMAGES, "captions.jsonl"):
        (data / name.removeprefix("images/")).symlink_to(tmp_path / name)
    dataset, rows = read_dataset(data)
    assert (dataset.describe_refusal(), {row.image for row in rows}) == (None, {"outside_root"})
    assert "Excluded 25 symbolic links" in dataset.warnings[0]


@pytest.mark.parametrize(
    ("name", "format_name"),
    [
        ("shard.00000.mds.zstd", "MDS"),
        ("a.tfrecord-00000-of-00001", "TFRecord"),
        ("a/data.mdb", "LMDB"),
    ],
)
def test_unsupported_format_is_called_by_its_name(tmp_path, name, format_name):
    write_files(tmp_path, {name: b"\0" * 9, "index.json": '{"shards": []}'})
    with pytest.raises(scanner.RefusedError, match=f"{name} is in the .*{format_name}"):
        read_dataset(tmp_path)


def test_scan_refuses_a_misread_before_it_needs_a_model(tmp_path):
    data = write_files(tmp_path / "data", IMAGES | {"captions.txt": build_lines("{caption}")})
    with pytest.raises(scanner.RefusedError, match=r"captions\.txt appears"):
        scanner.scan(data, tmp_path / "run", model=tmp_path / "absent")
    assert not (tmp_path / "run").exists()
