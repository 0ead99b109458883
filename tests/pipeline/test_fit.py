"""The conditions under which `fit` refuses to write a reference."""

import pytest

import scanner
from tests.support import run_cli, snapshot_files, write_shards


def test_reference_is_never_overwritten(tmp_path, reference, reference_data, tiny_model):
    files = snapshot_files(reference)
    assert {path.name for path in files} == {"shardscan-reference.json", "reference.safetensors"}
    stdout, _ = run_cli("fit", reference_data, "--out", reference, "--model", tiny_model)
    assert "320 images and 320 captions" in stdout
    with pytest.raises(scanner.RefusedError, match="a reference never changes"):
        scanner.fit(write_shards(tmp_path, [300]), reference, model=tiny_model)
    assert snapshot_files(reference) == files


def test_fit_on_fewer_than_300_rows_is_refused(tmp_path, tiny_model):
    data = write_shards(tmp_path / "data", [299])
    with pytest.raises(scanner.RefusedError, match="at least 300 rows"):
        scanner.fit(data, tmp_path / "out", model=tiny_model)
    with pytest.raises(scanner.RefusedError, match="built-in one is for ViT-B-32, not ViT-L-14"):
        scanner.scan(data, tmp_path / "out", model="ViT-L-14")
    assert not (tmp_path / "out").exists()
