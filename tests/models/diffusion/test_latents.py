"""Fits and scans with each latent, on a tiny CLIP and a tiny Stable Diffusion pipeline."""

import shutil

import pyarrow as pa
import pytest
from PIL import Image

import scanner
from benchmarks.monitoring import wait_until
from scanner.checks.reference.store import Reference
from scanner.storage.location import Location
from tests.support import (
    DecodeHooks,
    encode_image,
    query_rows,
    read_scores,
    run_cli,
    snapshot_files,
    start_cli,
    write_shard,
)

pytestmark = pytest.mark.slow
SD_ERRORS_SQL = "SELECT id, sd_recon_error FROM scores WHERE sd_recon_error IS NOT NULL ORDER BY id"


@pytest.fixture(scope="module")
def sd_arguments(tiny_model, tiny_pipeline):
    latent_arguments = ["--latent", "stable-diffusion", "--sd-model", tiny_pipeline]
    return ["--model", tiny_model, *latent_arguments, "--epochs", 2]


@pytest.fixture(scope="module")
def sd_reference(tmp_path_factory, reference_data, sd_arguments):
    """A Stable Diffusion reference whose fit was killed after one epoch, and then resumed."""
    directory = tmp_path_factory.mktemp("sd-reference")
    arguments = ["fit", reference_data, "--out", directory, *sd_arguments]
    hooks = DecodeHooks(tmp_path_factory.mktemp("signals"))
    with pytest.MonkeyPatch.context() as monkeypatch:
        hooks.install(monkeypatch)
        driver = start_cli(*arguments)
        wait_until(lambda: snapshot_files(directory, "scratch/*_at_*"))
        driver.kill()
        driver.communicate()
        assert not (directory / "denoiser.safetensors").exists()
        decode_count = len(hooks.get_decoder_pids())
        _, stderr = run_cli(*arguments)
    assert len(hooks.get_decoder_pids()) == decode_count > 0, "the sample is embedded only once"
    assert "Training: 2/2 epochs" in stderr
    return directory


def test_resumed_fit_equals_uninterrupted_fit(tmp_path, reference_data, sd_arguments, sd_reference):
    scan_arguments = ["scan", reference_data, "--out", tmp_path, "--sd-rows", 4, "--no-duplicates"]
    run_cli(*scan_arguments, *sd_arguments)
    expected = Reference.load(Location.parse(tmp_path / "reference"))
    assert Reference.load(Location.parse(sd_reference)).fingerprint == expected.fingerprint
    assert len(query_rows(tmp_path, SD_ERRORS_SQL)) == 4
    assert len([*sd_reference.iterdir()]) == 3


def test_stable_diffusion_reconstructs_the_top_sd_rows(tmp_path, sd_reference, reference):
    data, run = tmp_path / "data", tmp_path / "run"
    write_shard(data / "a.parquet", range(1000, 1030))
    write_shard(data / "b.parquet", pa.table({"image": [b""], "caption": ["of of of of"]}))
    scanner.scan(data, run, reference=sd_reference, sd_rows=5, pictures=2)
    top_errors = dict(query_rows(run, SD_ERRORS_SQL))
    sql = "SELECT id FROM scores WHERE status = 'ok' ORDER BY ood_score DESC LIMIT 5"
    assert {(row_id,) for row_id in top_errors} == {*query_rows(run, sql)}
    sql = "SELECT to_hex(image_digest) || '.png' FROM scores ORDER BY sd_recon_error DESC LIMIT 2"
    assert {(path.name,) for path in (run / "pictures").iterdir()} == {*query_rows(run, sql)}

    versions = snapshot_files(run, "*/*.p*")
    versions = {path: version for path, version in versions.items() if path.parent.name != "shards"}
    scanner.scan(data, run)
    assert versions.items() <= snapshot_files(run).items()

    next((run / "reconstructions").iterdir()).write_bytes(b"PAR1")
    assert scanner.scan(data, run).scanned_rows == 0
    assert dict(query_rows(run, SD_ERRORS_SQL)) == top_errors

    write_shard(data / "c.parquet", range(1040, 1019, -1))
    scanner.scan(data, run, sd_rows="all", pictures=0, workers=2)
    all_errors = query_rows(run, SD_ERRORS_SQL)
    assert len(all_errors) == 51
    for row_id, error in [*all_errors, *top_errors.items()]:  # ten images are in two shards
        assert error == dict(all_errors)[row_id]
    assert not (run / "pictures").exists()
    assert len(read_scores(run)) == 52

    sql = "SELECT count(*) FILTER ('image_poorly_reconstructed' IN reasons) AS n FROM audit"
    ((min_p_value,),) = query_rows(run, "SELECT min(p_value) FROM reconstructions")
    for rate, any_flagged in ((0.99 * min_p_value, False), (1.01 * min_p_value, True)):
        assert bool(scanner.query(run, sql, false_alarm_rate=rate)["n"][0].as_py()) == any_flagged

    scanner.scan(data / "a.parquet", tmp_path / "clip", reference=reference, duplicates=False)
    sql = "SELECT recon_error FROM scores WHERE shard = 'a.parquet' ORDER BY row"
    assert query_rows(run, sql) == query_rows(tmp_path / "clip", sql)


def test_modified_denoiser_weights_are_refused(tmp_path, sd_reference):
    data = write_shard(tmp_path / "a.parquet", range(3))
    modified_reference = shutil.copytree(sd_reference, tmp_path / "copy")
    (modified_reference / "denoiser.safetensors").write_bytes(b"other")
    with pytest.raises(scanner.RefusedError, match=r"denoiser\.safetensors is corrupt"):
        scanner.scan(data, tmp_path / "run", reference=modified_reference)


def test_paper_rule_flags_errors_above_the_reference_maximum(tmp_path, reference, reference_data):
    data, run = shutil.copytree(reference_data, tmp_path / "data"), tmp_path / "run"
    files = [encode_image(Image.new("RGB", (50, 50), color)) for color in ("red", "lime", "white")]
    write_shard(data / "outliers.parquet", pa.table({"image": files}))
    max_error = Reference.load(Location.parse(reference)).largest_error
    scanner.scan(data, run, reference=reference, duplicates=False)
    sql = (
        "SELECT id FROM audit WHERE flagged AND 'image_above_largest_error' IN reasons ORDER BY id"
    )
    expected = query_rows(run, f"SELECT id FROM scores WHERE recon_error > {max_error} ORDER BY id")
    assert query_rows(run, f"SELECT count(*) FROM scores WHERE recon_error = {max_error}") == [(1,)]
    assert 0 < len(expected) < 10
    assert query_rows(run, sql) == []
    stdout, _ = run_cli("query", run, sql, "--paper-rule", "--format", "csv")
    assert stdout.split()[1:] == [row_id for (row_id,) in expected]
    assert scanner.scan(data, run, paper_rule=True).scanned_rows == 0
    assert query_rows(run, sql) == expected
    assert len(scanner.query(run, sql, paper_rule=False)) == 0
