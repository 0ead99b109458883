"""The built-in reference, adapted to synthetic features that are far from COCO's."""

import numpy as np
import pyarrow as pa
import pytest
import torch

from scanner.checks.coverage import find_unfitted_checks
from scanner.checks.reference.adaptation import adapt_checks
from scanner.checks.reference.fitting import load_batch
from scanner.checks.reference.store import BUILTIN_REFERENCE, Reference
from scanner.checks.runner import compute_findings
from scanner.checks.tensors import from_arrays
from scanner.schema import DEFAULT_FALSE_ALARM_RATE
from scanner.scorers.columns import SCORED_FEATURES

DEFAULT_ROW = {"status": "ok", "width": 640, "height": 480, "darkest": 0, "brightest": 255}


@pytest.fixture(scope="module")
def check_params():
    return Reference.load(BUILTIN_REFERENCE).check_params


def make_rows(check_params, row_count, domain=0, **columns):
    """Return rows whose features are scattered around a center that `domain` seeds."""
    mean, std = (
        np.concatenate([check_params[f"whitening.image.{i}.{name}"] for i in (4, 0, 1, 2, 3, 3, 3)])
        for name in ("mean", "spread")
    )
    rng = np.random.default_rng(domain)
    center = mean + std * rng.normal(size=len(mean))
    vectors = center + 0.1 * std * rng.normal(size=(row_count, len(mean)))
    return [
        DEFAULT_ROW
        | {"image_embedding": vector[:512], "image_taps": vector[512:], "expects_caption": False}
        | {"image_digest": int(rng.integers(2**62)), **columns}
        for vector in vectors
    ]


def compute_reasons(check_params, rows, *, is_adapted=True):
    features = pa.Table.from_pylist(rows, SCORED_FEATURES)
    if is_adapted:
        check_params = adapt_checks(check_params, features)
        assert find_unfitted_checks(check_params) == []
    params = from_arrays(check_params, torch.device("cpu"))
    return [
        [f["reason"] for f in findings if f["p_value"] <= DEFAULT_FALSE_ALARM_RATE]
        for findings in compute_findings(params, load_batch(features), {})["findings"].to_pylist()
    ]


@pytest.mark.parametrize("row_count", [1, 2, 3, 6, 30])
def test_being_unlike_coco_is_no_defect(check_params, row_count):
    rows = make_rows(check_params, row_count, width=160, height=32)
    assert all(compute_reasons(check_params, rows, is_adapted=False))
    assert not any(compute_reasons(check_params, rows))


def test_foreign_images_that_resemble_each_other_are_outliers(check_params):
    rows = make_rows(check_params, 56) + make_rows(check_params, 4, domain=1)
    is_strange = ["image_strange" in reasons for reasons in compute_reasons(check_params, rows)]
    assert is_strange == [False] * 56 + [True] * 4


def test_rules_use_the_medians_of_the_set(check_params):
    rows = make_rows(check_params, 9, width=32, height=32, brightest=45)
    rows[0] |= {"width": 8, "height": 8}
    rows[1] |= {"brightest": 8}
    assert compute_reasons(check_params, rows) == [
        ["image_too_small"],
        ["image_too_dark"],
        *[[]] * 7,
    ]


@pytest.mark.parametrize("row_count", [1, 8])
def test_blank_images_are_flagged_however_common(check_params, row_count):
    rows = make_rows(check_params, row_count, darkest=255)
    assert compute_reasons(check_params, rows) == [["image_placeholder"]] * row_count


def test_set_without_usable_rows(check_params):
    rows = [{"status": "truncated", "expects_caption": False}] * 4
    assert compute_reasons(check_params, rows) == [["image_truncated"]] * 4
