"""The parts of decoding on a GPU that can run without one."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch

from scanner.data.decoding.decoder import decode_image
from scanner.data.decoding.jpeg import get_baseline_size
from scanner.pipeline.loading import gpu_decoding
from scanner.pipeline.loading.nvjpeg import STATUS_ARCH_MISMATCH, NvjpegError
from tests.data.decoding.jpeg_samples import (
    BASELINE_JPEGS,
    NON_BASELINE_JPEGS,
    generate_mutated_jpegs,
    make_jpeg,
)
from tests.loaders import (
    create_process_loader,
    create_row_range,
    create_thread_loader,
    crop_on_cpu,
    get_files,
    load_crops,
)
from tests.models.support import get_warnings


def get_size_if_eligible(file):
    return get_baseline_size(file, lambda width, height: True)


@pytest.mark.parametrize("name", [*BASELINE_JPEGS, *NON_BASELINE_JPEGS])
def test_only_complete_unrotated_baseline_jpegs_are_eligible(name):
    expected = (150, 101) if name in BASELINE_JPEGS else None
    assert get_size_if_eligible((BASELINE_JPEGS | NON_BASELINE_JPEGS)[name]) == expected


def test_every_eligible_file_also_decodes_on_the_cpu():
    files = generate_mutated_jpegs(1_500)
    eligible = [(file, size) for file in files if (size := get_size_if_eligible(file))]
    assert 100 < len(eligible) < 1_000
    decoded_sizes = [getattr(decode_image(file), "size", None) for file, _ in eligible]
    assert decoded_sizes == [size for _, size in eligible]


def test_rows_are_identical_whether_the_gpu_decoder_succeeds_or_fails(tmp_path, embedder):
    received_files = []

    def decode_views(buffer, spans, sizes):
        received_files.extend(files := get_files(buffer, spans))
        assert sizes.tolist() == [[150, 101]] * len(files)
        if error:
            raise error
        return crop_on_cpu(embedder.cropper, files)

    ineligible_by_size = map(make_jpeg, [(40, 40), (64, 1_100), (4_100, 300)])
    all_files = [*NON_BASELINE_JPEGS.values(), *BASELINE_JPEGS.values(), *ineligible_by_size]
    clean_range = create_row_range(tmp_path, pa.table({"image": all_files}))
    loader = create_process_loader(embedder, [decode_views])
    for error in (None, NvjpegError("nvjpegDecodeBatched", 4), torch.OutOfMemoryError()):  # noqa: B007
        for row_range in (clean_range, replace(clean_range, is_corrupted=True)):
            metadata, crops = load_crops(loader, row_range)
            thread_loader = create_thread_loader(embedder)
            expected_metadata, expected_crops = load_crops(thread_loader, row_range)
            assert metadata == expected_metadata
            np.testing.assert_array_equal(crops, expected_crops)
    assert received_files == [*BASELINE_JPEGS.values()] * 3


@pytest.mark.parametrize(
    ("status", "offset", "expected_warning"),
    [(0, 0, None), (STATUS_ARCH_MISMATCH, 0, None), (5, 0, "status 5"), (0, 2, "pixels differ")],
)
def test_gpu_decoders_are_used_only_if_they_work_and_agree_with_the_cpu(
    embedder, monkeypatch, caplog, status, offset, expected_warning
):
    def create_decoder():
        if status:
            raise NvjpegError("nvjpegCreateEx", status)

    def decode_views(decoder, crop_size, buffer, spans, sizes):
        return crop_on_cpu(embedder.cropper, get_files(buffer, spans)) + offset

    monkeypatch.setattr(gpu_decoding, "BatchDecoder", create_decoder)
    monkeypatch.setattr(gpu_decoding, "_decode_views", decode_views)
    decoders = gpu_decoding.create_gpu_decoders(embedder.cropper, 3)
    assert len(decoders) == (0 if status or offset else 3)
    warnings = get_warnings(caplog)
    assert [expected_warning in text for text in warnings] == [True] * bool(expected_warning)
