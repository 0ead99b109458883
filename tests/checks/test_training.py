"""Fits on small or contaminated samples, and with a model that has no hidden features."""

import pyarrow as pa
import pytest
import torch

import scanner
from benchmarks.tiny_model import save_tiny_model
from tests.checks.datasets import SyntheticEmbeddings, compute_flagged_fraction, make_distinct_rows
from tests.support import encode_image, make_image, make_rows, query_rows, write_shard


def test_sample_with_few_distinct_images_gets_rules_and_exact_duplicates(
    tmp_path, tiny_model, capsys
):
    rows = make_rows([seed % 20 for seed in range(300)]).select(["id", "image"])
    data = write_shard(tmp_path / "a.parquet", rows)
    summary = scanner.scan(data, tmp_path / "run", model=tiny_model)
    assert "too few different images for statistical checks" in capsys.readouterr().err
    assert summary.reasons == {"duplicate_exact": 280}
    sql = "SELECT count(ood_score), count(ood_p_value), count(flagged) FROM audit"
    assert query_rows(tmp_path / "run", sql) == [(0, 0, 300)]


@pytest.mark.slow
def test_defect_in_20_percent_of_untrusted_sample_is_flagged(tmp_path, tiny_model):
    seeds = range(400, 500)
    images = [make_image(seed).point(lambda level: 190 + level // 5) for seed in seeds]
    defective_rows = make_distinct_rows(seeds).set_column(
        1, "image", pa.array(map(encode_image, images))
    )
    write_shard(tmp_path / "data/good.parquet", make_distinct_rows(range(400)))
    write_shard(tmp_path / "data/bad.parquet", defective_rows)

    def measure_flagged_fractions(trusted):
        run = tmp_path / f"trusted-{trusted}"
        scanner.scan(tmp_path / "data", run, model=tiny_model, trusted=trusted, duplicates=False)
        return dict(query_rows(run, "SELECT shard, avg(flagged::INT) FROM audit GROUP BY 1"))

    fractions = measure_flagged_fractions(trusted=False)
    assert fractions["bad.parquet"] >= 0.9
    assert fractions["good.parquet"] <= 0.05
    assert measure_flagged_fractions(trusted=True)["bad.parquet"] <= 0.1


@pytest.mark.slow
def test_model_without_hidden_features_is_checked_on_embeddings(tmp_path, reference_data):
    resnet_config = {"image_size": 32, "layers": [1, 1, 1, 1], "width": 8, "head_width": 8}
    model = save_tiny_model(tmp_path / "model", vision_cfg=resnet_config)
    scanner.scan(reference_data, tmp_path / "run", model=model, trusted=True)
    sql = "SELECT count(ood_p_value + recon_error), avg(ood_p_value) FROM scores"
    assert query_rows(tmp_path / "run", sql) == [(320, pytest.approx(0.5, abs=0.05))]


@pytest.mark.parametrize(("probability", "expected_recall"), [(0.4, 0.2), (0.6, 1.0)])
def test_rows_that_a_scorer_flags_do_not_raise_the_joint_threshold(probability, expected_recall):
    """The sample's 12 outliers are so few that the outlier filter alone retains them."""
    embeddings = SyntheticEmbeddings()
    concepts = torch.cat([torch.arange(988) % 20, torch.arange(100, 112)])
    sample = embeddings.make_batch(
        concepts,
        [None] * 1_000,
        watermark_probability=[0.0] * 988 + [probability] * 12,
        has_trained_heads=[True] * 1_000,
    )
    params = embeddings.fit_params(sample)
    unseen = embeddings.make_batch(
        torch.arange(200, 400), [None] * 200, has_trained_heads=[True] * 200
    )
    assert compute_flagged_fraction(params, unseen) == pytest.approx(expected_recall, abs=0.1)


def test_calibration_row_count_excludes_rows_that_a_scorer_flags():
    embeddings = SyntheticEmbeddings()
    sample = embeddings.make_batch(
        torch.arange(400) % 20,
        [None] * 400,
        watermark_probability=[0.0] * 250 + [0.6] * 150,
        has_trained_heads=[True] * 400,
    )
    assert embeddings.train_checks(sample).calibration_row_count == 250
