"""Zero-shot classification and negative labels."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from torch.nn.functional import normalize

import scanner
from scanner.checks.class_prompts import build_class_prompts
from scanner.checks.metrics.zero_shot import compute_zero_shot_metrics, fit_zero_shot
from scanner.checks.tensors import to_float64
from scanner.models.clip.loading import load_open_clip
from scanner.models.families import CLIP_LOGIT_SCALE
from scanner.models.weights import resolve_model
from tests.checks.datasets import SyntheticEmbeddings
from tests.support import make_rows, read_scores, run_cli, write_shard


def test_leave_one_out_correction_removes_negative_score_bias():
    dataset, classes = SyntheticEmbeddings(), torch.arange(200) % 20
    fitted_batch, held_out_batch = (dataset.make_batch(classes, classes) for _ in range(2))
    params = to_float64(
        fit_zero_shot(fitted_batch.modalities["image"], dataset.class_embeddings, CLIP_LOGIT_SCALE)
    )

    def measure_bias(params):
        fitted_metrics, held_out_metrics = (
            compute_zero_shot_metrics(params, batch.modalities["image"], batch.labels_N)
            for batch in (fitted_batch, held_out_batch)
        )
        return abs((fitted_metrics["negative_score"] - held_out_metrics["negative_score"]).mean())

    zeroed_digests = {key: params[key] * 0 for key in params if key.endswith("but_for")}
    assert measure_bias(params) < measure_bias(params | zeroed_digests) / 3


@pytest.mark.parametrize("logit_scale", [CLIP_LOGIT_SCALE, 10.0])
def test_class_probability_uses_the_logit_scale(logit_scale):
    dataset, classes = SyntheticEmbeddings(), torch.arange(20)
    images = dataset.make_batch(classes, classes).modalities["image"]
    params = to_float64(fit_zero_shot(images, dataset.class_embeddings, logit_scale))
    cosines_NC = normalize(images.embeddings_NW) @ normalize(dataset.concepts[:20].double()).T
    actual_N = compute_zero_shot_metrics(params, images, classes)["class_probability"]
    expected_N = (logit_scale * cosines_NC).softmax(1).amax(1)
    torch.testing.assert_close(actual_N, expected_N, rtol=1e-4, atol=0)


@pytest.mark.slow
def test_scan_with_classes_matches_open_clip(tmp_path, tiny_model):
    class_names = ["cat", '=dog\'s "bowl"', "red_table", "cat"]
    (class_file := tmp_path / "classes.txt").write_text("\n".join(class_names))
    rows = make_rows(range(300)).append_column("Label", pa.array([0, 2, 9, None, 1] * 60))
    data, run = write_shard(tmp_path / "data/a.parquet", rows).parent, tmp_path / "run"
    write_shard(data / "b.parquet", pa.table({"image": [b""], "label": [b"a mask"]}))
    scan_arguments = ("scan", data, "--out", run, "--no-duplicates", "--classes", class_file)
    _, stderr = run_cli(*scan_arguments, "--model", tiny_model)
    assert "too close to chance" in stderr
    assert "60 labels matched no class, such as '9'" in stderr
    assert not (run / "scratch").exists()

    *scores, unusable_row = read_scores(run)
    expected_labels = ["cat", "red_table", None, None, class_names[1]]
    assert [row["label_class"] for row in scores[:5]] == expected_labels
    assert {unusable_row[name] for name in ("mcm", "predicted_class", "negative_score")} == {None}
    model, transform, tokenizer = load_open_clip(resolve_model(str(tiny_model)))
    tokens = tokenizer(build_class_prompts(class_names))
    prompts = model.encode_text(tokens, normalize=True).view(8, 4, -1)
    pixels = [transform(Image.open(pa.BufferReader(image))) for image in rows["image"].to_pylist()]
    images = model.encode_image(torch.stack(pixels), normalize=True)
    expected_mcm = (images @ prompts[0].T).softmax(1).amax(1)
    np.testing.assert_allclose([row["mcm"] for row in scores], expected_mcm, atol=1e-5)
    probabilities = (100 * images @ normalize(prompts.mean(0)).T).softmax(1)
    predictions = probabilities[:, :3].argmax(1)
    expected_classes = [class_names[index] for index in predictions]
    assert [row["predicted_class"] for row in scores] == expected_classes
    np.testing.assert_allclose(
        [row["class_probability"] for row in scores],
        probabilities.amax(1) * (1 + (predictions == 0)),  # "cat" is listed twice
        atol=1e-3,
    )

    single_row = write_shard(tmp_path / "single.parquet", rows.slice(7, 1))
    scanner.scan(single_row, tmp_path / "single", reference=run / "reference", duplicates=False)
    assert read_scores(tmp_path / "single")[0] == scores[7] | {"shard": "single.parquet", "row": 0}

    class_file.write_text("cat\ndog\nred_table\ncat")
    assert "--classes is 4 names" in run_cli(*scan_arguments, expected_exit_code=2)[1]
