"""`shardscan inspect`: the normality diagnostics, their grades and the command's output."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from scanner import RefusedError
from scanner.analysis.wclip.grading import grade_diagnostics
from scanner.analysis.wclip.inspect import inspect
from scanner.checks.reference.normality import (
    compute_anderson_darling,
    compute_diagnostics,
    run_test_per_feature,
)
from scanner.checks.reference.store import Reference
from scanner.checks.reference.whitening import Whitening
from scanner.models.weights import PINNED_MODELS
from scanner.storage.location import Location
from tests.analysis.support import (
    make_correlated_vectors,
    run_cli_in_process,
    run_cli_tracing_imports,
)


def fit_and_diagnose(embeddings):
    return compute_diagnostics(embeddings, Whitening.fit(embeddings))


def test_anderson_darling_matches_scipy_averaged_over_complete_groups():
    vectors = np.random.default_rng(0).standard_t(5, (600, 40))
    expected = [
        np.mean([stats.anderson(group, method="interpolate").statistic for group in groups])
        for groups in vectors[:500].T.reshape(40, 2, 250)
    ]
    np.testing.assert_allclose(run_test_per_feature(compute_anderson_darling, vectors), expected)


def test_normal_embeddings_are_graded_good():
    diagnostics = fit_and_diagnose(make_correlated_vectors(3_000, 32))
    assert diagnostics.anderson_darling_pass_rate == diagnostics.dagostino_pearson_pass_rate == 1
    assert (diagnostics.chi_mean, diagnostics.chi_std) == pytest.approx(
        (stats.chi.mean(32), stats.chi.std(32)), abs=1e-4
    )
    assert diagnostics.norms.std == pytest.approx(diagnostics.chi_std, rel=0.05)
    held_out = diagnostics.held_out
    assert (held_out.rows, held_out.variance) == (600, pytest.approx(1, abs=0.05))
    assert held_out.correlation == pytest.approx(held_out.chance_correlation, rel=0.2)
    assert abs(held_out.whitened_cosines.mean) < 0.01 < 0.1 < held_out.raw_cosines.mean
    verdict = grade_diagnostics(diagnostics, "image")
    assert (verdict.grade, verdict.advice) == ("good", [])


def test_slightly_heavy_tails_pass_grouped_tests_and_fail_whole_sample_tests():
    embeddings = np.random.default_rng(0).standard_t(15, (10_000, 16)) * np.arange(1, 17)
    diagnostics = fit_and_diagnose(embeddings)
    assert diagnostics.whole_sample_anderson_darling_pass_rate < 0.2
    assert diagnostics.whole_sample_dagostino_pearson_pass_rate < 0.2
    assert diagnostics.anderson_darling_pass_rate > 0.9
    assert diagnostics.dagostino_pearson_pass_rate > 0.9


def test_clusters_aligned_with_test_groups_are_graded_poor():
    rng = np.random.default_rng(0)
    embeddings = rng.normal(size=(8, 8)).repeat(250, axis=0) + 0.05 * rng.normal(size=(2_000, 8))
    verdict = grade_diagnostics(fit_and_diagnose(embeddings), "image")
    assert verdict.grade == "poor"
    assert "a reference for each cluster" in verdict.advice[0]


@pytest.mark.parametrize(
    ("embeddings", "expected_advice"),
    [
        (make_correlated_vectors(300, 128), "Held-out rows have a variance of 2."),
        (make_correlated_vectors(300, 200), "was shrunk. Fit on at least 1,000"),
        (make_correlated_vectors(10, 4), "too few rows"),
        (np.tile(make_correlated_vectors(7), (50, 1)), "Only 7 of the 350 images are distinct"),
        (np.tile(np.eye(2, 12), (150, 1)), "Only 2 of the 300"),
    ],
)
def test_small_samples_get_advice_and_finite_output(embeddings, expected_advice, tmp_path, capsys):
    whitening = Whitening.fit(embeddings)
    Reference(
        model=PINNED_MODELS["ViT-B-16"],
        whitenings={"image": whitening},
        diagnostics={"image": compute_diagnostics(embeddings, whitening)},
    ).save(Location.parse(tmp_path))

    assert run_cli_in_process("inspect", tmp_path, "--format", "json") == 0
    summary = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert summary["caption"] is None
    assert summary["verdicts"]["image"]["grade"] != "good"

    assert run_cli_in_process("inspect", tmp_path) == 0
    table = " ".join(capsys.readouterr().out.split())
    assert expected_advice in table
    assert "Captions: not fitted" in table


def test_duplicates_of_fitted_rows_are_not_held_out():
    embeddings = np.tile(make_correlated_vectors(300, 128), (5, 1))
    assert fit_and_diagnose(embeddings).held_out.variance > 2


def test_fitted_reference_has_diagnostics_and_plots(reference, tmp_path):
    summary = inspect(reference, plots=tmp_path / "plots.png")
    assert (summary.image.rows, summary.image.dimensions) == (320, 16)
    assert summary.image.norms != summary.caption.norms
    assert "image_blurred" in summary.faults
    assert "pair" in summary.checks
    assert len(Image.open(tmp_path / "plots.png").getcolors(10**6)) > 100


def test_diagnostics_are_required_but_not_fingerprinted(reference, tmp_path):
    stripped_reference = replace(Reference.load(Location.parse(reference)), diagnostics={})
    assert stripped_reference.fingerprint == inspect(reference).fingerprint
    stripped_reference.save(Location.parse(tmp_path))
    with pytest.raises(RefusedError, match="no diagnostics"):
        inspect(tmp_path)


def test_invalid_arguments_are_rejected(reference, tmp_path):
    with pytest.raises(RefusedError, match=r"\.png"):
        inspect(reference, plots=tmp_path / "plots")
    with pytest.raises(RefusedError, match="not a reference"):
        inspect(tmp_path)
    metadata_path = shutil.copytree(reference, tmp_path / "copy") / "shardscan-reference.json"
    metadata_path.write_text(metadata_path.read_text().replace("chi_mean", "mean"))
    with pytest.raises(RefusedError, match=r"shardscan-reference\.json is .*chi_mean"):
        inspect(metadata_path.parent)


def test_cli_inspects_builtin_reference_without_torch_ray_or_matplotlib():
    stdout, imported_modules = run_cli_tracing_imports("inspect", "--format", "json")
    assert "numpy" in imported_modules
    assert not imported_modules & {"torch", "ray", "matplotlib"}
    summary = json.loads(stdout)
    for key in ("anderson_darling_pass_rate", "dagostino_pearson_pass_rate"):
        assert 0.9 <= summary["image"][key] <= 1
        assert 0.5 < summary["caption"][key] < summary["image"][key]
