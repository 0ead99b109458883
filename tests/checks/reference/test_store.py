"""Saving and loading a reference."""

import pytest
import safetensors.numpy

from scanner import RefusedError
from scanner.checks.reference.store import BUILTIN_REFERENCE, TENSORS_FILE, Reference
from scanner.checks.reference.whitening import Whitening
from scanner.models.weights import PINNED_MODELS
from scanner.storage.location import Location
from scanner.storage.metadata import REFERENCE_METADATA_NAME
from tests.checks.datasets import make_correlated_vectors


def test_reference_round_trips_and_corruption_is_detected(tmp_path):
    directory, vectors = Location.parse(tmp_path), make_correlated_vectors(30)
    whitening = Whitening.fit(vectors)
    saved = Reference(model=PINNED_MODELS["ViT-B-16"], whitenings={"image": whitening})
    saved.save(directory)
    loaded = Reference.load(directory)
    assert (loaded.fingerprint, loaded.model) == (saved.fingerprint, saved.model)
    loaded_norms = loaded.whitenings["image"].compute_norms(vectors)
    assert (loaded_norms == whitening.compute_norms(vectors)).all()

    data = (directory / TENSORS_FILE).read_bytes()
    without_matrix = safetensors.numpy.save({"image.mean": whitening.mean})
    for corrupt_data in (data[:-1] + bytes([data[-1] ^ 1]), data[:100], b"", without_matrix):
        (directory / TENSORS_FILE).write_bytes(corrupt_data)
        with pytest.raises(RefusedError, match="is corrupt"):
            Reference.load(directory)
    with pytest.raises(RefusedError, match="is not a reference"):
        Reference.load(directory / "missing")


def test_builtin_reference_is_complete_and_under_15_mb():
    reference = Reference.load(BUILTIN_REFERENCE)
    assert reference.model == PINNED_MODELS["ViT-B-32"]
    row_counts = {name: whitening.row_count for name, whitening in reference.whitenings.items()}
    assert row_counts == {"image": 2242, "caption": 2242}
    files = [BUILTIN_REFERENCE / name for name in BUILTIN_REFERENCE.list_names()]
    assert sum(file.get_version().size for file in files) < 15e6


def test_saving_a_loaded_reference_preserves_its_files(tmp_path):
    directory = Location.parse(tmp_path)
    Reference.load(BUILTIN_REFERENCE).save(directory)
    expected_metadata = (BUILTIN_REFERENCE / REFERENCE_METADATA_NAME).read_json()
    expected_metadata["model"].setdefault("precision", "auto")  # an optional key
    assert (directory / REFERENCE_METADATA_NAME).read_json() == expected_metadata
    expected_tensors = (BUILTIN_REFERENCE / TENSORS_FILE).read_bytes()
    assert (directory / TENSORS_FILE).read_bytes() == expected_tensors
