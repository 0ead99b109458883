"""The Triton kernels on the CPU, in Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from scanner.models.clip.preprocessing import (
    OVERVIEW_HEIGHT,
    compute_crop_geometry,
    extract_corners,
    is_overview_vertical_first,
)
from tests.support import REPOSITORY_ROOT

pytest.importorskip("triton")
pytestmark = pytest.mark.slow


def run_with_interpreter(*arguments):
    """Run Python in a subprocess, since Triton reads `TRITON_INTERPRET` on import."""
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=REPOSITORY_ROOT,
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_block_kernels_match_torch():
    test_path = Path(__file__).with_name("test_kernels.py")
    assert "13 passed" in run_with_interpreter("-m", "pytest", "-q", "-m", "gpu", test_path)


def test_resize_kernel_is_within_one_level_of_pillow(tmp_path):
    crop_size, sizes = 40, [(101, 67), (20, 57), (40, 40), (50, 170), (45, 60), (300, 41)]
    generator = np.random.default_rng(0)
    images = [generator.integers(256, size=(*size[::-1], 3), dtype=np.uint8) for size in sizes]
    path = tmp_path / "pixels.pt"
    torch.save(torch.cat([torch.from_numpy(image).ravel() for image in images]), path)
    program = (
        "import sys, numpy, torch; from scanner.models.clip.kernels.resize import extract_views; "
        f"crops = extract_views(torch.load(sys.argv[1]), numpy.array({sizes}), {crop_size}); "
        "torch.save(crops, sys.argv[1])"
    )
    run_with_interpreter("-c", program, path)
    for image, size, actual in zip(images, sizes, torch.load(path).numpy(), strict=True):
        width, height, left, top, _ = compute_crop_geometry(*size, crop_size)
        resized = np.array(Image.fromarray(image).resize((width, height)), int)
        crop = resized[top : top + crop_size, left : left + crop_size]
        first_size = crop_size, size[1]
        if is_overview_vertical_first(*size, crop_size):
            first_size = size[0], OVERVIEW_HEIGHT
        overview = Image.fromarray(image).resize(first_size).resize((crop_size, OVERVIEW_HEIGHT))
        expected = np.concatenate([crop, extract_corners(resized, crop.shape), overview])
        errors = np.abs(expected - actual)
        assert errors.max() <= 1
        assert errors.mean() < 0.005
