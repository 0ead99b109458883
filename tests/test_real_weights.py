"""End-to-end tests with OpenAI's weights and real images. They download the models on first use."""

import io
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageFilter, ImageOps

import scanner
from benchmarks import fidelity
from scanner.models.clip.embedder import OPEN_CLIP_PATH
from tests.support import REPOSITORY_ROOT, encode_image, query_rows, run_cli, write_shard

pytestmark = pytest.mark.slow


def test_vit_l_14_matches_paper_norms(tmp_path, shared_data):
    for agreement in fidelity.measure_fidelity(tmp_path, "cpu").values():
        assert agreement.rank_correlation >= 0.999
        assert agreement.median_error <= 0.003
        assert agreement.max_error <= 0.01


def test_demo_runs_from_a_wheel_on_a_terminal_offline(tmp_path):
    site_directory = tmp_path / "site"
    pip_arguments = ["install", "--quiet", "--no-deps", "--target", site_directory, REPOSITORY_ROOT]
    subprocess.run([sys.executable, "-m", "pip", *pip_arguments], check=True)
    assert {path.parent.name for path in site_directory.glob("*/__init__.py")} == {"scanner"}
    scanner.download("ViT-B-32")

    controller_fd, terminal_fd = pty.openpty()
    stdout = subprocess.check_output(
        [site_directory / "bin/shardscan", "demo"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site_directory), "HF_HUB_OFFLINE": "1"},
        stderr=terminal_fd,
        text=True,
    )
    os.close(terminal_fd)
    terminal_output = b""
    with suppress(OSError):
        while chunk := os.read(controller_fd, 4096):
            terminal_output += chunk

    assert "16 rows from 1 shard: 14 ok" in stdout
    assert b"\rScanning 100%" in terminal_output
    assert b"built-in" in terminal_output
    [path_description] = re.findall(r"Running on the CPU \((.+)\)", terminal_output.decode())
    assert path_description != OPEN_CLIP_PATH
    run = tmp_path / "shardscan-demo/run"
    assert query_rows(run, "SELECT arg_min(id, clip_score) FROM scores") == [("wrong_caption",)]
    reasons_by_id = dict(query_rows(run, "SELECT id, reasons FROM audit"))
    flagged_ids = {row_id for row_id, reasons in reasons_by_id.items() if reasons}
    assert flagged_ids == {"wrong_caption", "spam_caption", "truncated_file", "error_page"}
    assert "caption_keyword_spam" in reasons_by_id["spam_caption"]
    assert reasons_by_id["wrong_caption"] == ["duplicate_exact", "pair_mismatch"]
    assert "Nothing to scan" in run_cli("demo", cwd=tmp_path)[0]


def test_defects_get_their_reason_and_clean_images_of_any_size_pass(tmp_path, shared_data):
    """The built-in reference was fitted on other images than Flickr's, and other corruptions."""
    image_corruptions = {
        "image_blurred": lambda image: image.filter(ImageFilter.GaussianBlur(3)),
        "image_blocky": lambda image: Image.open(io.BytesIO(encode_image(image, quality=5))),
        "image_sideways": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    }
    caption_corruptions = {
        "caption_scrambled": lambda text: " ".join(sorted(text.split())),
        "caption_keyword_spam": lambda text: (
            f"{text.split()[1]}, best price, buy now, hd, free, top"
        ),
        "pair_mismatch": lambda text: f"A {len(text)} layer wedding cake on a kitchen table.",
    }
    columns = ["image", "caption"]
    source_rows = iter(pq.read_table(shared_data / "flickr", columns=columns).to_pylist())
    rows = [next(source_rows) | {"id": "clean"} for _ in range(50)]
    for reason in [*image_corruptions, *caption_corruptions, "duplicate_near"] * 4:
        row = next(source_rows) | {"id": reason}
        image = Image.open(io.BytesIO(row["image"]))
        if reason in image_corruptions:
            row["image"] = encode_image(image_corruptions[reason](image), quality=95)
        elif reason in caption_corruptions:
            row["caption"] = caption_corruptions[reason](row["caption"])
        else:
            rows.append(row | {"id": "clean"})
            row["image"] = encode_image(ImageOps.mirror(ImageOps.crop(image, 6)), quality=80)
        rows.append(row)
    full_size_rows = pq.read_table(shared_data / "coco-full", columns=columns).slice(0, 30)
    rows += [row | {"id": "clean"} for row in full_size_rows.to_pylist()]
    scanner.scan(write_shard(tmp_path / "a.parquet", pa.Table.from_pylist(rows)), tmp_path / "run")

    sql = """SELECT id, count(*) FILTER (reasons[1] = id OR id = 'clean' AND flagged)
             FROM audit GROUP BY id"""
    flagged_counts = dict(query_rows(tmp_path / "run", sql))
    assert flagged_counts.pop("clean") <= 5
    assert min(flagged_counts.values()) >= 3, flagged_counts
