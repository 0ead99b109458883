"""CoCa's raw embeddings, SigLIP's temperature, and references that were fitted without them."""

import json
import shutil
from dataclasses import replace

import numpy as np
import open_clip
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import scanner
from benchmarks.tiny_model import save_tiny_coca
from scanner import RefusedError
from scanner.checks.reference.store import Reference
from scanner.models.clip.embedder import Embedder
from scanner.models.clip.query_embedding import QueryEmbedder
from scanner.models.families import detect_family
from scanner.models.weights import PINNED_MODELS, ModelSpec, resolve_model, select_model
from scanner.scorers.heads import has_trained_heads
from scanner.storage.location import Location
from tests.models.support import CPU, load_model
from tests.support import make_image, query_rows, write_shard


def remove_family(spec):
    """Return `spec` as a release without families stored it."""
    return ModelSpec.model_validate(spec.model_dump(exclude={"family", "logit_scale"}))


@pytest.fixture(scope="module")
def tiny_coca(tmp_path_factory):
    return save_tiny_coca(tmp_path_factory.mktemp("model") / "tiny-coca")


@pytest.fixture(scope="module")
def siglip_run(tmp_path_factory, tiny_siglip):
    """A scan of `data`, beside it, which has fitted a reference."""
    directory = tmp_path_factory.mktemp("siglip")
    write_shard(directory / "data/a.parquet", range(320))
    scanner.scan(directory / "data", directory / "run", model=tiny_siglip)
    return directory / "run"


def test_family_of_each_builtin_architecture_matches_its_name():
    for name in open_clip.list_models():
        is_coca, is_siglip = name.startswith("coca") or "mammut" in name, "siglip" in name.lower()
        expected = "coca" if is_coca else "siglip" if is_siglip else "clip"
        assert detect_family(open_clip.get_model_config(name)) == expected, name


@torch.inference_mode()
def test_coca_embeddings_are_raw_in_scans_and_queries(tiny_coca):
    (model, transform), spec = load_model(tiny_coca), resolve_model(str(tiny_coca))
    embedder, query_embedder, image = Embedder(spec, CPU, 1), QueryEmbedder(spec), make_image(0)
    pixels, tokens = torch.tensor(embedder.cropper(image)[None]), embedder.tokenizer(["a cat"])
    for expected, scanned, queried in (
        (
            model.visual(transform(image)[None])[0],
            embedder.encoder.encode_images(pixels)(),
            query_embedder.embed_images([image]),
        ),
        (
            model.text(tokens)[0],
            embedder.encoder.encode_captions(tokens)(),
            query_embedder.embed_texts(["a cat"]),
        ),
    ):
        assert expected.norm() > 2
        assert_close(scanned, expected)
        assert_close(torch.tensor(queried).float(), expected)


def test_normalized_coca_spec_is_refused_wherever_it_would_embed(tiny_coca):
    spec = resolve_model(str(tiny_coca))
    old_spec = remove_family(spec)
    assert old_spec.identity != spec.identity
    for use_spec in (
        lambda: select_model(None, None, old_spec),
        lambda: select_model(str(tiny_coca), None, old_spec),
        lambda: Embedder(old_spec, CPU, 1),
        lambda: QueryEmbedder(old_spec),
    ):
        with pytest.raises(RefusedError, match=r"needs a new fit, because .* normalized"):
            use_spec()


@pytest.mark.parametrize("name", [None, "ViT-B-16-SigLIP2:webli", "ViT-B-16-SigLIP2"])
def test_siglip_tag_without_hidden_features_needs_a_new_fit(name):
    spec = PINNED_MODELS["ViT-B-16-SigLIP2"].model_copy(update={"name": "ViT-B-16-SigLIP2:webli"})
    assert has_trained_heads(spec)
    old_spec = remove_family(spec)
    assert not has_trained_heads(old_spec)
    with pytest.raises(RefusedError, match="needs a new fit"):
        select_model(name, None, old_spec)
    assert select_model("ViT-B-32", None, old_spec) == PINNED_MODELS["ViT-B-32"]


def test_siglip_reference_has_hidden_features_and_the_learned_temperature(siglip_run, tiny_siglip):
    reference = Reference.load(Location.parse(siglip_run / "reference"))
    weights = load_file(tiny_siglip / "open_clip_model.safetensors")
    expected = pytest.approx(weights["logit_scale"].exp().item(), abs=1e-4)
    assert reference.model.logit_scale == expected
    assert reference.check_params["pair.logit_scale"].item() == expected
    assert {"whitening.image.4.mean", "whitening.caption.4.mean"} <= reference.check_params.keys()
    assert query_rows(siglip_run, "SELECT count(ood_score) FROM scores") == [(320,)]


def test_scan_refuses_an_old_siglip_reference_and_its_run_stays_readable(siglip_run, tmp_path):
    run, data = shutil.copytree(siglip_run, tmp_path / "run"), siglip_run.with_name("data")
    reference = Reference.load(Location.parse(run / "reference"))
    old_reference = replace(reference, model=remove_family(reference.model))
    old_reference.save(Location.parse(tmp_path / "reference"))
    state = json.loads((run / "shardscan-run.json").read_text())
    text = json.dumps(state).replace(
        json.dumps(reference.model.model_dump()), json.dumps(old_reference.model.model_dump())
    )
    (run / "shardscan-run.json").write_text(text)
    for output_directory, options in (
        (run, {}),
        (tmp_path / "new", {"reference": tmp_path / "reference"}),
    ):
        with pytest.raises(RefusedError, match="tiny-siglip needs a new fit"):
            scanner.scan(data, output_directory, **options)
    sql = "SELECT id, ood_score, reasons FROM audit ORDER BY id"
    assert query_rows(run, sql) == query_rows(siglip_run, sql)
    assert np.isfinite(QueryEmbedder(old_reference.model).embed_texts(["a cat"])).all()
