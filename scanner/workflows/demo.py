"""`shardscan demo`: a first scan, on sample images that are already installed."""

import pyarrow as pa

from scanner.data.sample_images import SAMPLE_CAPTIONS, read_sample_image
from scanner.pipeline.scan import ScanSummary, scan
from scanner.storage.location import Location, PathLike, serialize_parquet


def demo(out: PathLike = "shardscan-demo", *, quiet: bool = False) -> ScanSummary:
    """Write a shard of sample images and a few defective rows, and scan it on the CPU.

    Args:
        out: The directory for the shard. The run is its subdirectory `run`.
        quiet: Whether to hide progress.

    Returns:
        The scan's summary.

    Raises:
        ShardscanError: The shard cannot be written, or `scan` failed.
    """
    directory = Location.parse(out)
    shard, content = directory / "shardscan-demo.parquet", serialize_parquet(_build_demo_table())
    # Rewriting an identical shard would change its version, and the scan would score it again.
    if not shard.exists() or shard.read_bytes() != content:
        shard.write_bytes(content)
    return scan(shard.url, (directory / "run").url, device="cpu", quiet=quiet)


def _build_demo_table() -> pa.Table:
    rows = [
        (file_name.partition(".")[0], read_sample_image(file_name), caption)
        for file_name, caption in SAMPLE_CAPTIONS.items()
    ]
    rocket, astronaut = read_sample_image("rocket.jpg"), read_sample_image("astronaut.png")
    rows += [
        ("wrong_caption", astronaut, "Two zebras graze on an open plain."),
        ("spam_caption", rocket, "BUY NOW cheap hd wallpaper 4k free download IMG_0042.jpg"),
        ("truncated_file", rocket[: len(rocket) // 2], SAMPLE_CAPTIONS["rocket.jpg"]),
        ("error_page", b"<html><h1>404 Not Found</h1></html>", "A dog runs on a beach."),
    ]
    return pa.table(list(zip(*rows, strict=True)), names=["id", "image", "caption"])
