"""Converts source rows to the model's inputs, pixels and tokens, and an Arrow table of the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scanner.checks.corruptions.selection import corrupt_caption, corrupt_image
from scanner.data.decoding.decoder import decode_image
from scanner.data.decoding.jpeg import get_baseline_size
from scanner.data.reader import SourceRow
from scanner.models.clip.preprocessing import MAX_ASPECT_RATIO, ResizeCrop
from scanner.models.clip.tokenization import Tokenizer
from scanner.models.diffusion.config import DenoiserInputSpec
from scanner.pipeline.loading.reading import RawRow
from scanner.schema import FEATURES, Status
from scanner.utils.hashing import compute_hash64

Pixels = NDArray[np.uint8]
# Smaller images are cheap to decode on a CPU, and larger ones would exhaust GPU memory.
GPU_SIDE_LENGTHS = range(64, 4097)


class _ImageInfo(NamedTuple):
    """The fields are columns of `FEATURES`."""

    status: Status
    width: int | None = None
    height: int | None = None
    image_digest: int | None = None
    picture: bytes | None = None  # the denoiser's input


METADATA = pa.schema(
    field for field in FEATURES if field.name in (*SourceRow._fields, *_ImageInfo._fields)
)


class PreprocessedChunk(NamedTuple):
    """Shapes in names: N rows, I rows with a usable image, C rows with a caption, T tokens."""

    metadata: pa.RecordBatch  # of `METADATA`
    has_image_N: NDArray[np.bool_]
    needs_gpu_decode_I: NDArray[np.bool_]
    has_caption_N: NDArray[np.bool_]
    tokens_CT: NDArray[np.int64]


@dataclass(frozen=True)
class Preprocessor:
    """A model's preprocessing. It is picklable, so that decoder processes can run it."""

    cropper: ResizeCrop
    tokenizer: Tokenizer

    def preprocess_rows(
        self,
        rows: Sequence[RawRow],
        input_spec: DenoiserInputSpec | None,
        output_BHWC: Pixels,
        *,
        allow_gpu_decode: bool = False,
    ) -> PreprocessedChunk:
        """Validate, decode, crop and tokenize `rows`.

        Args:
            rows: The chunk's rows.
            input_spec: The denoiser input to compute from each image, if any.
            output_BHWC: Receives the views of the images decoded here, without gaps.
            allow_gpu_decode: Only validate the JPEGs that a GPU can decode.
        """
        infos, needs_gpu_decode, outputs = [], [], iter(output_BHWC)
        for source, is_corrupted in rows:
            if isinstance(file := source.image, Status):
                infos.append(_ImageInfo(file))
            elif (
                allow_gpu_decode
                and not is_corrupted
                and (size := get_baseline_size(file, _is_gpu_size))
            ):
                infos.append(_ImageInfo(Status.OK, *size, compute_hash64(file)))
                needs_gpu_decode.append(True)
            elif isinstance(image := decode_image(file), Status):
                infos.append(_ImageInfo(image))
            else:
                if is_corrupted:
                    image = corrupt_image(image, source.shard, source.row)
                next(outputs)[...] = self.cropper.extract_views(image)
                denoiser_input = input_spec.encode_image(image) if input_spec else None
                infos.append(
                    _ImageInfo(Status.OK, *image.size, compute_hash64(file), denoiser_input)
                )
                needs_gpu_decode.append(False)
        sources = zip(*(row.source for row in rows), strict=True)
        columns = dict(zip(SourceRow._fields, sources, strict=True))
        columns |= zip(_ImageInfo._fields, zip(*infos, strict=True), strict=True)
        captions = [*map(_get_model_text, rows)]
        return PreprocessedChunk(
            pa.record_batch(columns, schema=METADATA),
            np.array([bool(info.width) for info in infos]),
            np.array(needs_gpu_decode, bool),
            np.array([*map(bool, captions)]),
            self.tokenizer([*filter(None, captions)]).numpy(),
        )


def _is_gpu_size(width: int, height: int) -> bool:
    shorter, longer = sorted((width, height))
    return (
        shorter in GPU_SIDE_LENGTHS
        and longer in GPU_SIDE_LENGTHS
        and longer <= MAX_ASPECT_RATIO * shorter
    )


def _get_model_text(row: RawRow) -> str:
    """Return the text to embed, which is empty if the row has no caption."""
    source = row.source
    if not (source.caption and source.caption.strip()):
        return ""
    if row.is_corrupted:
        return corrupt_caption(source.caption, source.shard, source.row)
    return source.caption
