"""Decodes, resizes and crops validated JPEGs on a GPU, if its pixels agree with libjpeg's."""

import io
import logging
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from scanner.data.sample_images import SAMPLE_CAPTIONS, read_sample_image
from scanner.errors import describe_error
from scanner.models.clip.compilation import get_compile_errors
from scanner.models.clip.preprocessing import ResizeCrop
from scanner.pipeline.loading.nvjpeg import STATUS_ARCH_MISMATCH, BatchDecoder, NvjpegError

logger = logging.getLogger(__name__)

PROBE_SIZES = ((451, 301), (96, 257))
MAX_MEAN_ERROR = 0.25  # in 8-bit levels

# Takes the arguments of `BatchDecoder.decode`, and returns the images' views.
CropDecoder = Callable[[NDArray[np.uint8], NDArray[np.int64], NDArray[np.int32]], Tensor]


def create_gpu_decoders(cropper: ResizeCrop, count: int) -> list[CropDecoder]:
    """Return `count` decoders, or none if the CPU has to decode.

    A fallback logs a warning, unless the GPU has no JPEG engine.

    Args:
        cropper: The CPU's resize and crop, which the decoders must agree with.
        count: The number of threads that will decode concurrently.
    """
    files = _build_probe_files()
    images = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
    spans = np.array([*pairwise(accumulate(map(len, files), initial=0))])
    sizes = np.array([image.size for image in images], np.int32)
    try:
        decoders: list[CropDecoder] = [
            partial(_decode_views, BatchDecoder(), cropper.shape[0]) for _ in range(count)
        ]
        views = decoders[0](np.frombuffer(b"".join(files), np.uint8), spans, sizes).cpu().numpy()
    except get_compile_errors() as error:
        if not (isinstance(error, NvjpegError) and error.status == STATUS_ARCH_MISMATCH):
            logger.warning("A worker decodes on the CPU: %.300s.", describe_error(error))
        return []
    expected_views = [*map(cropper.extract_views, images)]
    mean_error = np.abs(views.astype(int) - expected_views).mean((1, 2, 3)).max()
    if mean_error > MAX_MEAN_ERROR:
        logger.warning(
            "A worker decodes on the CPU: the GPU's pixels differ by %.2f levels.", mean_error
        )
        return []
    return decoders


def _decode_views(
    decoder: BatchDecoder,
    crop_size: int,
    files: NDArray[np.uint8],
    spans_N2: NDArray[np.int64],
    sizes_N2: NDArray[np.int32],
) -> Tensor:
    from scanner.models.clip.kernels.resize import extract_views

    return extract_views(decoder.decode(files, spans_N2, sizes_N2), sizes_N2, crop_size)


def _build_probe_files() -> list[bytes]:
    source, files = Image.open(io.BytesIO(read_sample_image(next(iter(SAMPLE_CAPTIONS))))), []
    for size in PROBE_SIZES:
        for mode, subsampling in (("RGB", "4:4:4"), ("RGB", "4:2:2"), ("RGB", "4:2:0"), ("L", -1)):
            image = source.resize(size).convert(mode)
            image.save(file := io.BytesIO(), "JPEG", quality=90, subsampling=subsampling)
            files.append(file.getvalue())
    return files
