"""Reads the images of selected rows from a run's input data, as thumbnails."""

import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from typing import NamedTuple

from PIL import Image

from scanner.data.decoding.decoder import decode_image
from scanner.data.reader import ShardReader
from scanner.data.shard import Shard
from scanner.errors import OutageError, ShardscanError
from scanner.runs.run import Run
from scanner.runs.source import inspect_current_shards
from scanner.storage.location import Location
from scanner.storage.retry import NO_RETRIES, use_retry_policy
from scanner.utils.concurrency import map_in_threads
from scanner.utils.hashing import compute_hash64

# Thumbnails are optional, so these errors only omit the affected images.
_SOURCE_ERRORS = (ShardscanError, OSError, MemoryError)


class ImageKey(NamedTuple):
    """Identifies a scanned image by these columns of its row in `scores`."""

    shard: str
    row: int
    image_digest: int | None


def fetch_thumbnails(
    run: Run, image_keys: Iterable[ImageKey], max_size: int
) -> dict[ImageKey, Image.Image]:
    """Return the thumbnails of `fetch_converted_thumbnails` themselves."""
    return fetch_converted_thumbnails(run, image_keys, max_size, lambda image: image)


def fetch_converted_thumbnails[Result](
    run: Run,
    image_keys: Iterable[ImageKey],
    max_size: int,
    convert: Callable[[Image.Image], Result],
) -> dict[ImageKey, Result]:
    """Read images from the input data of `run`, downscale them and convert them.

    Input data that was deleted, was modified or does not respond raises no error, and requests to
    it are not retried.

    Args:
        run: The run that scanned the images.
        image_keys: The images to read. Keys without an `image_digest` are ignored.
        max_size: The maximum width and height of a thumbnail, in pixels.
        convert: Receives each upright RGB thumbnail, which need not stay in memory afterwards.

    Returns:
        The result of `convert` for each key whose row still has the bytes that were scanned.
    """
    keys_by_shard: dict[str, set[ImageKey]] = defaultdict(set)
    for key in image_keys:
        if key.image_digest is not None:
            keys_by_shard[key.shard].add(key)
    if not keys_by_shard:
        return {}

    thumbnails: dict[ImageKey, Result] = {}
    decode_lock = threading.Lock()  # One decoded image can take a gigabyte.
    outage_detected = threading.Event()

    def read_thumbnails(shard: Shard) -> None:
        requested_keys = keys_by_shard[shard.name]
        row_indices = sorted({key.row for key in requested_keys if key.row < shard.row_count})
        with closing(ShardReader()) as reader:
            for source_row in reader.read_rows(shard, row_indices, include_images=True):
                if not isinstance(source_row.image, bytes):
                    continue
                key = ImageKey(shard.name, source_row.row, compute_hash64(source_row.image))
                if key not in requested_keys:
                    continue
                with decode_lock:
                    image = decode_image(source_row.image)
                    if isinstance(image, Image.Image):
                        image.thumbnail((max_size, max_size), Image.Resampling.LANCZOS)
                        thumbnails[key] = convert(image)

    def try_read_thumbnails(shard: Shard) -> None:
        if outage_detected.is_set():
            return
        try:
            read_thumbnails(shard)
        except OutageError:
            outage_detected.set()
        except _SOURCE_ERRORS:
            pass

    with (
        suppress(*_SOURCE_ERRORS),
        use_retry_policy(NO_RETRIES),
        tempfile.TemporaryDirectory() as scratch_directory,
    ):
        shards = inspect_current_shards(run, list(keys_by_shard), Location(scratch_directory))
        map_in_threads(try_read_thumbnails, shards.values())
    return thumbnails
