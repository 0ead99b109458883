"""Writers of the layouts that other tools produce, with each format's own library if it has one."""

import base64
import gzip
import io
import json
import tarfile
import zipfile

import pyarrow as pa

from benchmarks.layouts import build_tar, write_files


def build_zip(members, compression=zipfile.ZIP_DEFLATED):
    """Return the content of a ZIP file with `members`, which maps names to bytes or text."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def build_image_files(rows, prefix=""):
    return {f"{prefix}{row['id']}.jpg": row["image"] for row in rows}


def build_metadata_lines(rows, prefix=""):
    records = ({"file_name": f"{prefix}{row['id']}.jpg", "text": row["caption"]} for row in rows)
    return "".join(f"{json.dumps(record)}\n" for record in records)


def build_coco_document(rows):
    return json.dumps(
        {
            "info": {"description": "Some captions of some images"},
            "images": [{"id": i, "file_name": f"{row['id']}.jpg"} for i, row in enumerate(rows)],
            "annotations": [
                {"id": row["id"], "image_id": index, "caption": row["caption"]}
                for index, row in reversed([*enumerate(rows)])
            ],
        }
    )


def build_conversation(row):
    return [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": row["caption"]}]


def create_iceberg_table(directory, schema, **options):
    """Return a new table at `directory`. Its catalog is in memory."""
    from pyiceberg.catalog.sql import SqlCatalog

    catalog = SqlCatalog("test", uri="sqlite:///:memory:", warehouse=directory.as_uri())
    catalog.create_namespace("sets")
    return catalog.create_table("sets.photos", schema, location=directory.as_uri(), **options)


def _add_deleted_row(rows):
    return pa.Table.from_pylist([rows[0] | {"id": "deleted"}, *rows])


def write_delta(directory, rows):
    import deltalake

    configuration = {"delta.columnMapping.mode": "name"}
    deltalake.write_deltalake(directory, _add_deleted_row(rows), configuration=configuration)
    deltalake.DeltaTable(directory).delete("id = 'deleted'")


def write_iceberg(directory, rows):
    rows = _add_deleted_row(rows).rename_columns({"caption": "old_name"})
    table = create_iceberg_table(directory, rows.schema)
    table.append(rows)
    table.delete("id = 'deleted'")
    table.update_schema().rename_column("old_name", "caption").commit()


def write_lance(directory, rows):
    import lance

    lance.write_dataset(_add_deleted_row(rows), directory).delete("id = 'deleted'")


def write_saved_dataset(directory, rows):
    import datasets

    dataset = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    dataset.save_to_disk(directory, num_shards=2)  # whose files the next call leaves
    dataset.save_to_disk(directory)


def write_polars_ipc(directory, rows):
    import polars

    directory.mkdir(parents=True)
    polars.DataFrame(rows).write_ipc(directory / "a.feather", compression="zstd")


def write_webdataset(directory, rows):
    import webdataset

    directory.mkdir(parents=True)
    with webdataset.TarWriter(str(directory / "00000.tar")) as writer:
        for row in rows:
            writer.write(
                {
                    "__key__": row["id"],
                    "image_0.jpg": row["image"],
                    "caption1.txt.gz": row["caption"],
                }
            )


def _build_coco(rows):
    boxes = {"images": [], "annotations": [{"image_id": 0, "bbox": [1, 2, 3, 4]}] * 3}
    return build_image_files(rows, "val2017/") | {
        "annotations/captions_val2017.json": build_coco_document(rows),
        "annotations/instances_val2017.json": json.dumps(boxes),
    }


def _build_zipped_coco(rows):
    return {
        "val2017.zip": build_zip(build_image_files(rows, "val2017/"), zipfile.ZIP_STORED),
        "annotations_trainval2017.zip": build_zip(
            {"annotations/captions_val2017.json": build_coco_document(rows)}
        ),
    }


def _build_llava_json(rows):
    records = [
        {"id": row["id"], "image": f"00/{row['id']}.jpg", "conversations": build_conversation(row)}
        for row in rows
    ]
    return {
        "chat.json": json.dumps(records),
        "images.zip": build_zip(build_image_files(rows, "00/")),
    }


def _build_llava_parquet(rows):
    images = [[{"bytes": row["image"], "path": f"{row['id']}.jpg"}] for row in rows]
    return {"a.parquet": {"images": images, "conversations": [*map(build_conversation, rows)]}}


def _build_flickr_tokens(rows):
    tokens = "".join(f"{row['id']}.jpg#0\t{row['caption']}\n" for row in rows)
    return build_image_files(rows, "Flicker8k_Dataset/") | {
        "Flickr8k.token.txt": tokens,
        "Flickr8k.lemma.token.txt": tokens,
        "Flickr_8k.trainImages.txt": "\n".join(build_image_files(rows)),
    }


def _build_flickr30k(rows):
    lines = "".join(f"{row['id']}.jpg| 0| {row['caption']}\n" for row in rows)
    table = {"results.csv": f"image_name| comment_number| comment\n{lines}"}
    return table | build_image_files(rows, "flickr30k_images/")


def _build_zipped_flickr8k(rows):
    lines = "".join(f"{row['id']}.jpg,{row['caption']}\n" for row in rows)
    members = build_image_files(rows, "Images/") | {"captions.txt": f"image,caption\n{lines}"}
    return {"archive.zip": build_zip(members, zipfile.ZIP_BZIP2)}


def _build_caption_files(rows, prefix=""):
    return {f"{prefix}{row['id']}.txt": row["caption"] for row in rows}


def _build_tar_with_table(rows):
    table = {"key": [row["id"] for row in rows], "caption": [row["caption"] for row in rows]}
    return {"00000.tar": build_tar(build_image_files(rows[::-1])), "00000.parquet": table}


def _build_tar_with_member(rows):
    members = build_image_files(rows, "a/") | {"a/metadata.jsonl": build_metadata_lines(rows)}
    return {"train.tar.gz": gzip.compress(build_tar(members, tarfile.GNU_FORMAT))}


def _build_base64_tsv(rows):
    lines = (f"{r['id']}\t{base64.b64encode(r['image']).decode()}\t{r['caption']}\n" for r in rows)
    return {"metadata.tsv": "".join(["id\timage\tcaption\n", *lines])}


def _build_data_uris(rows):
    uris = [f"data:image/jpeg;base64,{base64.b64encode(row['image']).decode()}" for row in rows]
    structs = [{"caption": row["caption"], "original_caption": "other"} for row in rows]
    return {"a.parquet": {"key": [row["id"] for row in rows], "uri": uris, "json": structs}}


def _write_built_files(build_files):
    return lambda directory, rows: write_files(directory, build_files(rows))


# Each writes rows with `id`, `image` and `caption` to a new directory.
REAL_LAYOUTS = {
    "delta": write_delta,
    "iceberg": write_iceberg,
    "lance": write_lance,
    "saved_dataset": write_saved_dataset,
    "feather": write_polars_ipc,
    "dotted_webdataset": write_webdataset,
} | {
    name: _write_built_files(build_files)
    for name, build_files in {
        "coco": _build_coco,
        "zipped_coco": _build_zipped_coco,
        "llava_json": _build_llava_json,
        "llava_parquet": _build_llava_parquet,
        "flickr_tokens": _build_flickr_tokens,
        "flickr30k": _build_flickr30k,
        "zipped_flickr8k": _build_zipped_flickr8k,
        "caption_directory": lambda rows: (
            build_image_files(rows, "images/x/") | _build_caption_files(rows, "captions/x/")
        ),
        "zip": lambda rows: {
            "a.zip": build_zip(build_image_files(rows) | _build_caption_files(rows))
        },
        "tar_with_table": _build_tar_with_table,
        "tar_with_member": _build_tar_with_member,
        "gzip_table": lambda rows: (
            build_image_files(rows)
            | {"metadata.jsonl.gz": gzip.compress(build_metadata_lines(rows).encode())}
        ),
        "base64_tsv": _build_base64_tsv,
        "data_uris": _build_data_uris,
    }.items()
}
