"""The rows and tensors that a scorer receives, and the validation of its results."""

from functools import partial

import numpy as np
import pyarrow as pa
import pytest
import torch

from scanner import OutputColumn, RefusedError, Scorer
from scanner.scorers.batch import MaskedTensor
from scanner.scorers.custom import report_scorer_errors
from scanner.scorers.runner import ScorerRunner

TABLE = pa.table(
    {
        "shard": ["a.parquet"] * 5,
        "row": range(5),
        "caption": ["zero", None, "two", "three", "four"],
        "width": pa.array([10, 11, None, 13, 14], pa.int32()),
    }
)


def create_tensors():
    """Each value is its row's index. Row 3 has pixels, but its embedding was not finite."""

    def create_tensor(rows):
        return MaskedTensor(np.isin(range(5), rows), torch.tensor(rows).float())

    return {
        "pixels": create_tensor([0, 1, 3, 4]),
        "image_embeddings": create_tensor([0, 1, 4]),
        "caption_embeddings": create_tensor([0, 2, 3, 4]),
    }


def run_scorer(scorer_modality, score_batch, tensors=None, *, keep_pixels=True):
    class FunctionScorer(Scorer):
        uses_pixels = keep_pixels
        modality, columns = scorer_modality, (OutputColumn("value", "A value."),)

        def score(self, batch):
            return score_batch(batch)

    runner = ScorerRunner(FunctionScorer(), None, partial(report_scorer_errors, "module:Class"))
    return runner.append_columns(TABLE, tensors or create_tensors())["value"].to_pylist()


@pytest.mark.parametrize(
    ("modality", "attribute", "expected"),
    [
        ("image", "pixels", [0, 1, None, None, 4]),
        ("image", "widths", [10, 11, None, None, 14]),
        ("caption", "caption_embeddings", [0, None, 2, 3, 4]),
        ("pair", "image_embeddings", [0, None, None, None, 4]),
        ("pair", "caption_embeddings", [0, None, None, None, 4]),
    ],
)
def test_only_rows_with_the_modality_are_scored(modality, attribute, expected):
    assert run_scorer(modality, lambda batch: {"value": getattr(batch, attribute)}) == expected


def test_missing_caption_is_an_empty_string():
    values = run_scorer("image", lambda batch: {"value": [*map(len, batch.captions)]})
    assert values == [4, 0, None, None, 4]


def test_scorer_is_not_called_without_rows():
    tensors = create_tensors() | {"image_embeddings": MaskedTensor(np.zeros(5, bool), None)}
    assert run_scorer("image", pytest.fail, tensors) == [None] * 5


def test_in_place_operation_does_not_change_the_features():
    tensors = create_tensors()
    run_scorer("image", lambda batch: {"value": batch.image_embeddings.zero_()}, tensors)
    assert tensors["image_embeddings"].values_M.tolist() == [0, 1, 4]


def test_pixels_require_uses_pixels():
    with pytest.raises(RefusedError, match="uses_pixels is false"):
        run_scorer("image", lambda batch: batch.pixels, keep_pixels=False)


def test_batch_is_split_when_the_gpu_runs_out_of_memory():
    def score_one_row(batch):
        if len(batch) > 1:
            raise torch.OutOfMemoryError
        return {"value": batch.pixels}

    assert run_scorer("image", score_one_row) == [0, 1, None, None, 4]


@pytest.mark.parametrize(
    ("score_batch", "message"),
    [
        (lambda batch: None, r"a dict with the keys \['value'\], not NoneType"),
        (lambda batch: {"other": [1, 2, 3]}, r"not the keys \['other'\]"),
        (lambda batch: {"value": [1]}, "1 values of 'value' for 3 rows"),
        (lambda batch: {"value": batch.captions}, "'value': expected values of type double"),
        (lambda batch: batch.caption_embeddings, "requires the modality 'caption' or 'pair'"),
        (lambda batch: 1 / 0, r"ZeroDivisionError: .* \(.*test_runner.py, line \d+\)"),
        (lambda batch: open("absent.pt"), "absent.pt"),  # noqa: PTH123, SIM115
        (lambda batch: exit(3), "SystemExit: 3"),
    ],
)
def test_failure_names_the_scorer_and_the_batch(score_batch, message):
    with pytest.raises(RefusedError, match=f"module:Class .* row 0 of a.parquet: .*{message}"):
        run_scorer("image", score_batch)
