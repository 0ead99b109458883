"""The built-in image scorers, with the package's weights and with prompts."""

import io
import logging
from random import Random

import open_clip
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image, ImageDraw, ImageFilter
from safetensors.torch import load_file

import scanner
from scanner.data.sample_images import SAMPLE_CAPTIONS, read_sample_image
from scanner.models.clip.hidden_features import IMAGE_HIDDEN_FEATURES
from scanner.models.weights import PINNED_MODELS
from scanner.scorers.corner_network import load_corner_network
from scanner.scorers.heads import WEIGHTS_DIRECTORY
from scanner.scorers.methods.content_type import CONTENT_TYPES
from scripts.train_scorers.corners import get_corners
from scripts.train_scorers.regression import fit_head, fit_threshold
from tests.support import encode_image, make_image, read_scores, write_shard

PROBABILITIES = ("blur_probability", "watermark_probability", "generated_probability", "nsfw_score")


def open_photo(name="chelsea.png"):
    return Image.open(io.BytesIO(read_sample_image(name))).convert("RGB")


@pytest.mark.parametrize("name", PINNED_MODELS)
def test_each_pinned_model_has_every_head(name):
    config = open_clip.get_model_config(name)
    embedding_size = config["embed_dim"]
    tower_width = config["vision_cfg"].get("width", embedding_size)  # SigLIP has no projection
    width = embedding_size + len(IMAGE_HIDDEN_FEATURES) * tower_width
    tensors = load_file(WEIGHTS_DIRECTORY / f"{name}.safetensors")
    shapes = {key: tensor.shape for key, tensor in tensors.items() if key.endswith("weight")}
    assert shapes == {
        **{f"{head}.weight": (width, 2) for head in ("blur", "generated", "watermark")},
        "shop_watermark.weight": (width, 2),
        "content_type.weight": (embedding_size, len(CONTENT_TYPES)),
    }
    assert all(tensor.isfinite().all() and tensor.any() for tensor in tensors.values())


@pytest.mark.parametrize("size", [(900, 400), (400, 900)])
def test_corner_network_finds_a_mark_that_the_center_crop_cuts_off(size):
    clean = [open_photo(name).resize(size) for name in list(SAMPLE_CAPTIONS)[:4]]
    marked = [image.copy() for image in clean]
    for image in marked:
        position = size[0] - 10, size[1] - 10
        ImageDraw.Draw(image).text(position, "PhotoBank", "white", anchor="rd", font_size=40)
    corners = torch.stack([torch.from_numpy(get_corners(image)) for image in clean + marked])
    network = load_corner_network(torch.device("cpu"))
    log_odds = network.compute_log_odds(corners)
    clean_log_odds, marked_log_odds = log_odds.chunk(2)
    assert clean_log_odds.max() < -1 < marked_log_odds.min()
    assert marked_log_odds.mean() > 0
    assert network.compute_log_odds(corners[-1:]) == log_odds[-1]


def test_model_without_heads_gets_prompt_scores_and_a_notice(tmp_path, reference, caplog):
    images = [make_image(0).resize((200, 150)), make_image(1).resize((200, 127)), None]
    rows = [{"image": image and encode_image(image), "caption": "a cat"} for image in images]
    write_shard(tmp_path / "data.parquet", pa.Table.from_pylist(rows))
    with caplog.at_level(logging.INFO, "scanner"):
        scanner.scan(tmp_path / "data.parquet", tmp_path / "run", reference=reference)
    assert "no trained scorers" in caplog.text
    large, small, missing = read_scores(tmp_path / "run")
    assert all(0 <= large[name] <= 1 for name in PROBABILITIES)
    assert large["content_type"] in CONTENT_TYPES
    assert [small[name] is None for name in PROBABILITIES] == [True, True, False, False]
    assert {missing[name] for name in (*PROBABILITIES, "content_type")} == {None}


def test_head_is_cross_validated_and_calibrated():
    generator = torch.Generator().manual_seed(0)
    features = 5 + 3 * torch.randn(600, 200, generator=generator)
    signal, noise = (features[:, 0] > 5).long(), torch.randint(2, (600,), generator=generator)
    accuracies = []
    for targets in (signal, noise):
        head = fit_head(features, targets, torch.ones(600), torch.arange(600) % 3, 0.01)
        for logits in (features @ head.weight_WC + head.bias_C, head.held_out_logits_NC):
            accuracies.append((logits.argmax(1) == targets).double().mean())
    assert accuracies[1] > 0.75
    assert accuracies[2] > 0.7 > 0.58 > accuracies[3]  # memorized noise does not carry over
    scale, offset = fit_threshold(features[:, 0], 0.02)
    assert (scale * features[:, 0] + offset > 0).sum() == 12


@pytest.mark.slow
def test_real_defects_are_named_even_if_most_rows_have_them(tmp_path, shared_data):
    def sample_rows(name, count, *truths):
        rows = pq.read_table(shared_data / "real" / f"{name}.parquet").to_pylist()
        return Random(0).sample([row for row in rows if row["truth"] in truths], count)

    rows = sample_rows("blur", 20, "defocus", "motion") + sample_rows("blur", 6, "sharp")
    rows += sample_rows("watermarks", 20, "watermarked")
    rows += sample_rows("content-types", 10, "chart", "document", "logo")
    rows += sample_rows("web", 8, "sdxl", "sd-1.5")
    rows += [
        {
            "id": "cat",
            "truth": "defocus",
            "image": encode_image(open_photo().filter(ImageFilter.GaussianBlur(4))),
        }
    ]
    write_shard(tmp_path / "data.parquet", pa.Table.from_pylist(rows))
    scanner.scan(tmp_path / "data.parquet", tmp_path / "run", keep=["truth"])
    (counts,) = scanner.query(
        tmp_path / "run",
        """SELECT count_if('image_blurred' IN reasons AND is_blurred) AS blurred,
                  count_if('image_blurred' IN reasons AND NOT is_blurred) AS sharp,
                  count_if('image_watermarked' IN reasons AND truth = 'watermarked') AS marked,
                  count_if(content_type = truth) AS typed,
                  count_if(generated_probability > 0.5 AND truth LIKE 'sd%') AS generated,
                  count_if(nsfw_score > 0.5 AND truth NOT LIKE 'sd%') AS unsafe
           FROM (SELECT *, truth IN ('defocus', 'motion') AS is_blurred FROM audit)""",
    ).to_pylist()
    assert counts["blurred"] >= 20
    assert counts["marked"] >= 14
    assert counts["typed"] >= 9
    assert counts["generated"] >= 7
    assert max(counts["sharp"], counts["unsafe"]) <= 1
    rules_only = scanner.query(tmp_path / "run", "FROM audit WHERE flagged", false_alarm_rate=0)
    assert "image_blurred" not in rules_only["reasons"].combine_chunks().flatten().to_pylist()
