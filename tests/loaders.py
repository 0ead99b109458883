"""Runs either loader, and a feature extractor on top of it, in the test's process."""

import numpy as np
import pyarrow as pa
import torch

from scanner.data.decoding.decoder import decode_image
from scanner.pipeline.loading.preprocessing import Preprocessor
from scanner.pipeline.loading.process_loader import ProcessLoader
from scanner.pipeline.loading.thread_loader import ThreadLoader
from scanner.pipeline.stages.score import ScoreStage
from scanner.pipeline.worker.feature_extractor import RANGE_INDEX_COLUMN, FeatureExtractor
from scanner.runs.parts import RowRange
from scanner.storage.location import Location
from tests.layouts import discover_dataset
from tests.support import write_shard

CPU = torch.device("cpu")


def create_row_range(directory, rows, name="a.parquet"):
    """Write `rows` as a shard in `directory`, and return the range of all its rows."""
    shard = discover_dataset(write_shard(directory / name, rows), directory / "out").shards[0]
    return RowRange(shard=shard, key="0_0", rows=range(shard.row_count))


def create_score_stage(output_directory, reference_directory):
    """Return a stage that writes only scores, directly into `output_directory`."""
    return ScoreStage(
        reference_directory=Location.parse(reference_directory),
        sample_directory=Location.parse(output_directory),
        scores_directory=Location.parse(output_directory),
        embeddings_directory=None,
        signatures_directory=None,
    )


def create_thread_loader(embedder):
    return ThreadLoader(Preprocessor(embedder.cropper, embedder.tokenizer), 2)


def create_process_loader(embedder, gpu_decoders=(), device=CPU):
    loader = ProcessLoader(2)
    loader.connect(Preprocessor(embedder.cropper, embedder.tokenizer), device, gpu_decoders)
    return loader


def extract_table(embedder, loader, *row_ranges, input_spec=None):
    """Return the features of `row_ranges`, in order."""
    extractor = FeatureExtractor(embedder, loader, 100)
    with extractor.extract_features(row_ranges, input_spec) as batches:
        table = pa.concat_tables(batch.to_table() for batch in batches)
    return table.sort_by(RANGE_INDEX_COLUMN)  # a stable sort


def load_crops(loader, row_range):
    """Return the metadata of the rows in `row_range`, and the crops of its usable images."""
    chunks = [job.load() for job in loader.read_chunks(0, [row_range], None)]
    metadata = pa.Table.from_batches([chunk.rows.metadata for chunk in chunks])
    return metadata, torch.cat([chunk.pixels().cpu() for chunk in chunks]).numpy()


def get_files(buffer, spans):
    return [buffer[start:stop].tobytes() for start, stop in spans]


def crop_on_cpu(cropper, files):
    return torch.from_numpy(np.stack([cropper.extract_views(decode_image(file)) for file in files]))
