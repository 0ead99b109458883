"""`scan --dry-run`."""

import subprocess
import sys

from benchmarks.layouts import LAYOUTS, write_files
from scanner.analysis.preview import preview
from scanner.cli import main
from tests.real_layouts import REAL_LAYOUTS, build_image_files
from tests.support import make_image, make_rows, snapshot_files

ROWS = make_rows(range(4)).to_pylist()


def test_dry_run_prints_the_layout_without_a_model_or_any_output_file(tmp_path):
    REAL_LAYOUTS["coco"](tmp_path / "data", [ROWS[0] | {"caption": "a\x1b[2J\ncat"}, *ROWS[1:]])
    files = snapshot_files(tmp_path)
    command = [sys.executable, "-X", "importtime", "-m", "scanner", "scan", tmp_path / "data"]
    result = subprocess.run(
        [*command, "--dry-run", "--out", tmp_path / "run"],
        capture_output=True,
        text=True,
        check=True,
    )
    lines, image = result.stdout.splitlines(), make_image(0)
    assert lines[:6] == [
        "4 rows in 1 shard.",
        "COCO captions, 1 shard: image = file_name, caption = caption, id = id",
        "Sample rows:",
        "  'id0', row 0 of annotations/captions_val2017.json",
        f"    image: {image.width} x {image.height}, {len(ROWS[0]['image']):,} bytes",
        "    caption: a\\x1b[2J cat",
    ]
    assert lines[12:] == ["Left out 1 file:", "  annotations/instances_val2017.json"]
    assert not {"torch", "ray"} & {
        line.rpartition("|")[2].strip() for line in result.stderr.splitlines()
    }
    assert (snapshot_files(tmp_path), (tmp_path / "run").exists()) == (files, False)


def test_dry_run_shows_a_misread_and_then_refuses_it(tmp_path, capsys):
    write_files(tmp_path, build_image_files(ROWS) | {"captions.txt": "a cat\n" * 4})
    assert main(["scan", str(tmp_path), "--dry-run"]) == 2
    stdout, stderr = capsys.readouterr()
    assert ("  captions.txt" in stdout, "captions.txt appears to hold" in stderr) == (True, True)
    assert main(["scan", str(tmp_path), "--dry-run", "--caption-column", "none"]) == 0


def test_row_count_of_many_tars_is_estimated(tmp_path):
    for index in range(100):
        files = LAYOUTS["webdataset"](ROWS)
        write_files(tmp_path, {name.replace("00000", f"{index:05}"): files[name] for name in files})
    summary = preview(tmp_path)
    assert (summary.rows, summary.is_estimate, summary.shards, summary.refusal) == (
        400,
        True,
        100,
        None,
    )
    assert [(layout.name, layout.shards) for layout in summary.layouts] == [("tar", 25)]
    assert len({row.shard for row in summary.samples}) == 3
