"""P-values, and the false-alarm rate that they give on clean rows."""

import math

import pytest
import torch

import scanner
from scanner.checks.calibration import compute_p_values, fit_p_value_curve
from tests.checks.datasets import make_distinct_rows
from tests.support import query_rows, run_cli, write_shard

FLAGGED_FRACTION_SQL = "SELECT avg(flagged::INT) FROM audit"


@pytest.fixture(scope="module")
def half_fitted_run(tmp_path_factory, tiny_model):
    """A run of 4,000 rows, whose reference was fitted on the first 2,000."""
    directory = tmp_path_factory.mktemp("half-fitted")
    data, run = directory / "data", directory / "run"
    write_shard(data / "fitted.parquet", make_distinct_rows(range(2000)))
    scanner.scan(data, run, model=tiny_model, sample_rows=2000, trusted=True)
    write_shard(data / "new.parquet", make_distinct_rows(range(2000, 4000)))
    scanner.scan(data, run)
    return run


def test_p_values_are_empirical_tail_fractions_and_extrapolate():
    curve = fit_p_value_curve(torch.arange(1, 1000).double(), torch.empty(0).double())
    p_values = compute_p_values(curve, torch.tensor([-math.inf, 980, 999, 1500, 1e9]).double())
    assert p_values[:3].tolist() == pytest.approx([1, 0.0232, 0.0025], rel=0.02)
    assert 0 < p_values[4] < p_values[3] < p_values[2]


@pytest.mark.slow
@pytest.mark.parametrize("false_alarm_rate", [None, 0.1])
def test_false_alarm_rate_holds_for_fitted_and_new_rows(half_fitted_run, false_alarm_rate):
    sql = """SELECT avg((len([r FOR r IN reasons IF r NOT LIKE 'duplicate%']) > 0)::INT) AS rate
             FROM audit GROUP BY shard ORDER BY shard"""
    table = scanner.query(half_fitted_run, sql, false_alarm_rate=false_alarm_rate)
    fitted_rate, new_rate = table["rate"].to_pylist()
    expected_rate = false_alarm_rate or 0.02
    half_standard_error = math.sqrt(expected_rate * (1 - expected_rate) / 2000) / 2
    assert fitted_rate == pytest.approx(expected_rate - half_standard_error, abs=0.003)
    assert new_rate == pytest.approx(expected_rate, abs=3 * math.sqrt(expected_rate / 1000))


@pytest.mark.slow
def test_row_is_flagged_iff_p_value_is_at_most_the_rate(half_fitted_run):
    sql = """SELECT bool_and((ood_p_value <= 0.02) = (len([f FOR f IN findings IF f.p_value > 0
             AND f.reason IN reasons]) > 0)),
             list(ood_p_value ORDER BY ood_score) = list(ood_p_value ORDER BY ood_p_value DESC),
             count(flagged) FROM audit WHERE 0 NOT IN [f.p_value FOR f IN findings]"""
    ((is_consistent, is_monotonic, row_count),) = query_rows(half_fitted_run, sql)
    assert (is_consistent, is_monotonic) == (True, True)
    assert row_count > 3900


@pytest.mark.slow
def test_changed_rate_is_stored_without_rescanning(tmp_path, reference, reference_data):
    run = tmp_path / "run"
    scan_arguments = ("scan", reference_data, "--out", run)
    run_cli(*scan_arguments, "--reference", reference)
    ((default_fraction,),) = query_rows(run, FLAGGED_FRACTION_SQL)

    stdout, _ = run_cli(*scan_arguments, "--false-alarm-rate", 0.3)
    ((raised_fraction,),) = query_rows(run, FLAGGED_FRACTION_SQL)
    assert raised_fraction > default_fraction + 0.2
    assert "Nothing to scan" in stdout
    assert f"Flagged {round(raised_fraction * 320)} rows" in stdout
    assert "'false_alarm_rate'), 0.3" in (run / "views.sql").read_text()
    assert scanner.scan(reference_data, run).false_alarm_rate == 0.3

    stdout, stderr = run_cli(
        "query", run, FLAGGED_FRACTION_SQL, "--false-alarm-rate", 0.001, "--format", "csv"
    )
    assert float(stdout.split()[-1]) < default_fraction
    assert "too few to hold a false-alarm rate of 0.001" in stderr
    assert "5,000 rows" in stderr


@pytest.mark.parametrize("false_alarm_rate", [-0.1, 2, math.nan])
def test_out_of_range_rate_is_refused(tmp_path, false_alarm_rate):
    with pytest.raises(scanner.RefusedError, match=r"such as 0\.02 for 2%"):
        scanner.scan(tmp_path, tmp_path / "run", false_alarm_rate=false_alarm_rate)
