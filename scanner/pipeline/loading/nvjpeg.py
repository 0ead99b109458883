"""nvJPEG's batched decoding on a GPU's JPEG engines, as `nvjpeg.h` declares it.

A batch is described by arrays of addresses, so it costs two calls and no Python object for each
image, and the interpreter lock is free meanwhile.
"""

import ctypes
import weakref
from functools import cache
from importlib.metadata import distribution

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scanner.models.cuda import create_future

BACKEND_HARDWARE = 3
OUTPUT_RGBI = 5  # interleaved
UPSAMPLING_WITH_INTERPOLATION = 1 << 5  # of chroma, as libjpeg does
STATUS_ARCH_MISMATCH = 7  # the GPU has no JPEG engine
IMAGE_STRUCT = np.dtype([("channel", np.uintp, 4), ("pitch", np.uintp, 4)])  # nvjpegImage_t


class NvjpegError(RuntimeError):
    """A function of nvJPEG returned a nonzero `status`."""

    def __init__(self, function_name: str, status: int) -> None:
        super().__init__(f"{function_name} returned status {status}")
        self.status = status


class BatchDecoder:
    """A decoder state for the current device, for one thread at a time."""

    def __init__(self) -> None:
        self._handle, self._state = ctypes.c_void_p(), ctypes.c_void_p()
        options = BACKEND_HARDWARE, None, None, UPSAMPLING_WITH_INTERPOLATION
        _call("nvjpegCreateEx", *options, ctypes.byref(self._handle))
        _call("nvjpegJpegStateCreate", self._handle, ctypes.byref(self._state))
        weakref.finalize(self, _destroy, self._handle, self._state).atexit = False

    def decode(
        self, files: NDArray[np.uint8], spans_N2: NDArray[np.int64], sizes_N2: NDArray[np.int32]
    ) -> Tensor:
        """Decode JPEGs on the current stream, and wait for them.

        Args:
            files: The buffer that holds the files.
            spans_N2: Each file's start and stop offsets in `files`.
            sizes_N2: Each image's width and height.

        Returns:
            The images' RGB pixels, concatenated, on the device.

        Raises:
            NvjpegError: The engines rejected a file, or nvJPEG ran out of memory.
        """
        byte_counts = 3 * sizes_N2.prod(1)
        pixels = torch.empty(int(byte_counts.sum()), dtype=torch.uint8, device="cuda")
        images = np.zeros(len(sizes_N2), IMAGE_STRUCT)
        images["channel"][:, 0] = pixels.data_ptr() + byte_counts.cumsum() - byte_counts
        images["pitch"][:, 0] = 3 * sizes_N2[:, 0]
        addresses, lengths = files.ctypes.data + spans_N2[:, 0], spans_N2[:, 1] - spans_N2[:, 0]
        arrays = addresses.ctypes, lengths.ctypes, images.ctypes
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        context = self._handle, self._state
        create_future(pixels)()  # the engines may not wait for kernels that last used this memory
        try:
            _call("nvjpegDecodeBatchedInitialize", *context, len(images), 1, OUTPUT_RGBI)
            _call("nvjpegDecodeBatched", *context, *arrays, stream)
        finally:  # submitted work uses the state and the buffers, even after an error
            create_future(pixels)()
        return pixels


@cache
def _load_library() -> ctypes.CDLL:
    path = distribution("nvidia-nvjpeg").locate_file("nvidia/cu13/lib/libnvjpeg.so.13")
    return ctypes.CDLL(str(path))


def _call(function_name: str, *arguments: object) -> None:
    if status := _load_library()[function_name](*arguments):
        raise NvjpegError(function_name, status)


def _destroy(handle: ctypes.c_void_p, state: ctypes.c_void_p) -> None:
    _call("nvjpegJpegStateDestroy", state)
    _call("nvjpegDestroy", handle)
