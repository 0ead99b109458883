"""Scans of under 300 rows, with ViT-B-32 and real images."""

import io
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import scanner
from scanner.checks.reference.store import BUILTIN_REFERENCE, Reference
from tests.edited_runs import update_run_state
from tests.support import encode_image, query_rows, write_shard

pytestmark = pytest.mark.slow


def read_reasons(run):
    return dict(query_rows(run, "SELECT id, reasons FROM audit WHERE flagged"))


def test_lora_set_has_only_its_defects_flagged(tmp_path, shared_data):
    plants = pq.read_table(shared_data / "plants").slice(0, 32).to_pylist()
    del plants[11:13]  # a carriage and a painting, which are outliers among photos of flowers
    rows = [row | {"caption": "sks"} for row in plants]
    images = [Image.open(io.BytesIO(row["image"])) for row in rows[:3]]
    noise = np.random.default_rng(0).normal(0, 40, np.shape(images[0]))
    noisy_image = Image.fromarray((images[0] + noise).clip(0, 255).astype(np.uint8))
    charts = pq.read_table(
        shared_data / "real/content-types.parquet", filters=[("truth", "=", "chart")]
    )
    defects = {
        "image_noisy": {"image": encode_image(noisy_image, quality=95)},
        "image_blocky": {"image": encode_image(images[1], quality=4)},
        "image_too_dark": {"image": encode_image(images[2].point(lambda level: level // 12))},
        "image_strange": {"image": charts["image"][0].as_py()},
        "pair_mismatch": {"caption": "A man rides a motorcycle down a city street."},
        "caption_file_name": {"caption": "IMG_0042.jpg"},
    }
    for row, (reason, changes) in zip(rows, defects.items(), strict=False):
        row |= changes | {"id": reason}
    for index, row in enumerate(rows[-5:]):
        row |= {"id": f"caption_boilerplate {index}", "caption": "Image not available"}
    rows[10] |= {"id": "pair_wrong_label", "label": "zebra"}
    classes = tmp_path / "classes.txt"
    classes.write_text("\n".join(sorted({row["label"] for row in rows})))
    data, run = tmp_path / "data", tmp_path / "run"
    write_shard(data / "a.parquet", pa.Table.from_pylist(rows))
    scanner.scan(data, run, classes=classes, workers=1)

    reasons_by_id = read_reasons(run)
    for row_id in [*defects, "pair_wrong_label", *(row["id"] for row in rows[-5:])]:
        assert row_id.split()[0] in reasons_by_id.pop(row_id)
    assert len(reasons_by_id) <= 1, reasons_by_id
    rule_rows = scanner.query(run, "FROM audit WHERE flagged", false_alarm_rate=0)
    assert len(rule_rows) == 7
    assert scanner.scan(data, run, classes=classes).scanned_rows == 0

    write_shard(data / "b.parquet", pa.Table.from_pylist(rows[8:9]))
    assert scanner.scan(data, run, workers=1).scanned_rows == 1


def test_run_is_adapted_again_as_it_grows(tmp_path, shared_data, capsys):
    data, run = tmp_path / "data", tmp_path / "run"
    drawings = pq.read_table(shared_data / "renditions", columns=["id", "image", "caption"])
    write_shard(data / "a.parquet", drawings.slice(0, 6))
    summary = scanner.scan(data, run, workers=1, duplicates=False)
    assert "adapts the built-in one" in capsys.readouterr().err
    assert summary.reference == Reference.load(BUILTIN_REFERENCE).fingerprint

    # A run of recipe version 4 has no adaptation, and gets one when it is upgraded.
    update_run_state(run, recipe_version=4, adaptation=None, fit=None)
    shutil.rmtree(run / "adapted")
    scanner.scan(data, run, workers=1)
    assert (run / "adapted").exists()
    assert read_reasons(run) == {}

    write_shard(data / "b.parquet", pa.table({"image": [b""] * 300}))
    assert scanner.scan(data, run, workers=1).scanned_rows == 306
    assert "outgrown the built-in reference" in capsys.readouterr().err
    assert json.loads((run / "shardscan-run.json").read_text())["adaptation"]["shard_keys"] is None
    assert query_rows(run, "FROM audit WHERE flagged AND status = 'ok'") == []
