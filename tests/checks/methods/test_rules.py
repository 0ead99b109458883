"""The rules, in a scan with the tiny model."""

import pyarrow as pa
from PIL import Image

import scanner
from tests.support import encode_image, make_image, make_rows, query_rows, write_shard


def test_rules_report_their_reasons_at_any_rate(tmp_path, reference):
    text = "a dog runs"
    cases = {
        "image_placeholder": (Image.new("RGB", (50, 50), "teal"), text),
        "image_too_dark": (make_image(1001).point(lambda level: level // 8), text + " on"),
        "image_washed_out": (
            make_image(1002).point(lambda level: 200 + level // 18),
            text + " under",
        ),
        "image_too_small": (make_image(1003).resize((12, 12)), text + " near"),
        "image_odd_aspect": (make_image(1004).resize((240, 40)), "a cat"),
        "caption_empty": (make_image(1005), None),
        "caption_file_name": (make_image(1006), "IMG_1234.JPG"),
        "clean": (make_image(1000), "the red dog"),
    }
    rows = [
        {"id": reason, "image": encode_image(image, "PNG"), "caption": caption}
        for reason, (image, caption) in cases.items()
    ]
    rows.append({"id": "image_empty", "image": b"", "caption": "the blue dog"})
    data, run = tmp_path / "data", tmp_path / "run"
    write_shard(data / "a.parquet", pa.Table.from_pylist(rows))
    write_shard(data / "no_captions.parquet", make_rows([1007]).select(["id", "image"]))
    scanner.scan(data, run, reference=reference, false_alarm_rate=0)

    expected_rows = [(row["id"], [row["id"]], True) for row in rows if row["id"] != "clean"]
    expected_rows += [("clean", [], False), ("id1007", [], False)]
    actual_rows = query_rows(run, "SELECT id, reasons, flagged FROM audit")
    assert sorted(actual_rows) == sorted(expected_rows)
    table = scanner.query(run, "SELECT id, reasons[1] AS reason FROM audit", false_alarm_rate=0.5)
    assert all(row["id"] == row["reason"] for row in table.to_pylist() if "_" in row["id"])
