"""Helpers that discover and read a dataset without a model."""

import tempfile
from contextlib import closing

from scanner.data.columns import ColumnOptions
from scanner.data.discovery import discover_shards
from scanner.data.index import IndexCache
from scanner.data.listing import FileListing, parse_roots
from scanner.data.reader import ShardReader
from scanner.storage.location import Location


def discover_dataset(data, output_directory, **column_options):
    """Return the `Dataset` of `data`, writing its indexes to `output_directory`."""
    output_directory = Location.parse(output_directory)
    listing = FileListing(parse_roots(data), output_directory=output_directory)
    return discover_shards(listing, ColumnOptions(**column_options), IndexCache(output_directory))


def read_dataset(data, **column_options):
    """Return the `Dataset` of `data`, and all its rows."""
    with tempfile.TemporaryDirectory() as output_directory, closing(ShardReader()) as reader:
        dataset = discover_dataset(data, output_directory, **column_options)
        rows = [
            row
            for shard in dataset.shards
            for row in reader.read_rows(shard, range(shard.row_count), include_images=True)
        ]
    return dataset, rows


def read_samples(data, **column_options):
    """Return the ID, image and caption of each row."""
    return [(row.id, row.image, row.caption) for row in read_dataset(data, **column_options)[1]]


def strip_id(row_id):
    """Remove the directory and extension that some layouts add to an ID."""
    return row_id.rpartition("/")[2].removesuffix(".jpg")
