"""Small data sets, and ways to run and watch the real command."""

import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import scanner
from benchmarks.watching import wait_for

ROOT = Path(__file__).resolve().parents[1]
WORDS = "a the dog cat red blue runs sits on under near field street table small old".split()  # noqa: SIM905


def encode(picture, kind="JPEG", **options):
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()


def picture(seed):
    random = np.random.default_rng(seed)
    blobs = Image.fromarray(random.integers(0, 256, (5, 5, 3), np.uint8))
    return blobs.resize(random.integers(24, 70, 2).tolist(), Image.Resampling.BICUBIC)


def make_rows(seeds, marks=None):
    """`marks` maps a position to bytes that tests/hooks acts on."""
    captions = [np.random.default_rng(seed).choice(WORDS, 2 + seed % 9) for seed in seeds]
    images = [encode(picture(seed)) + (marks or {}).get(at, b"") for at, seed in enumerate(seeds)]
    return pa.table(
        {
            "id": pa.array([f"id{seed}" for seed in seeds], pa.string()),
            "image": pa.array(images, pa.binary()),
            "caption": pa.array([" ".join(words) for words in captions], pa.string()),
        }
    )


def gate_all(rows):
    """With this many gates, one worker cannot be holding them all."""
    return dict.fromkeys(range(rows), b"<gate>")


def write_shard(path, rows, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = rows if isinstance(rows, pa.Table) else make_rows(rows)
    pq.write_table(table, path, **({"row_group_size": 50} | options))
    return path


def write_shards(folder, sizes, marks=None):
    """Write a.parquet, b.parquet and so on. `marks` is keyed by a shard's letter."""
    start = 0
    for letter, size in zip("abcdefgh", sizes, strict=False):
        rows = make_rows(range(start, start := start + size), (marks or {}).get(letter))
        write_shard(folder / f"{letter}.parquet", rows)
    return folder


def scores(run):
    return scanner.query(run, "FROM scores ORDER BY shard, row").to_pylist()


def rows_of(run, sql):
    return [tuple(row.values()) for row in scanner.query(run, sql).to_pylist()]


def snapshot(folder, pattern="**/*"):
    """Changes if any file is added, removed or written again."""
    files = (path for path in folder.glob(pattern) if path.is_file())
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}


def start(*arguments, **options):
    command = [sys.executable, "-m", "scanner", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, **(pipes | options))


def finish(process, expect=0):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == expect, f"{out}\n{err}"
    assert "Traceback" not in err, err
    return out, err


def shardscan(*arguments, expect=0, **options):
    return finish(start(*arguments, **options), expect)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Hooks:
    """The test's side of tests/hooks/sitecustomize.py."""

    def __init__(self, folder):
        self.folder = folder

    def install(self, monkeypatch):
        monkeypatch.setenv("SHARDSCAN_TEST_SIGNALS", str(self.folder))
        monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/hooks"), prepend=os.pathsep)

    def reset(self):
        for path in self.folder.iterdir():
            path.unlink()

    def close_gate(self):
        (self.folder / "gate-closed").touch()

    def open_gate(self):
        (self.folder / "gate-closed").unlink()

    def waiting(self, workers=1):
        """Wait until that many workers are held at the gate, and return their processes."""
        wait_for(lambda: len(list(self.folder.glob("*.waiting"))) >= workers)
        return [psutil.Process(int(path.stem)) for path in self.folder.glob("*.waiting")]

    def decoders(self):
        """Return a process id for each image that has been decoded."""
        log = self.folder / "decoded"
        return [int(line) for line in log.read_text().split()] if log.exists() else []
