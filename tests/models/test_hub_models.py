"""`--model hf-hub:` and `shardscan download`, with a local directory instead of the hub."""

import shutil

import pytest
import torch
from huggingface_hub import constants, errors
from safetensors.torch import load_file

import scanner
from benchmarks.tiny_model import TINY_SIGLIP_LOGIT_SCALE
from scanner import RefusedError
from scanner.models.clip.embedder import Embedder
from scanner.models.weights import PINNED_MODELS, resolve_model, select_model
from tests.models.support import CPU, create_embedder

NAME, FIRST_COMMIT, SECOND_COMMIT = "hf-hub:owner/model", "a" * 40, "b" * 40


@pytest.fixture
def commits(tmp_path, monkeypatch):
    """The directory of each commit of the hub's only repository. The last is the main branch."""
    directories, cache_directory = {}, tmp_path / "cache/models--owner--model"

    def download_file(repository, file_name, revision):
        commit = revision or next(reversed(directories), None)
        if commit not in directories or not (directories[commit] / file_name).exists():
            raise errors.LocalEntryNotFoundError(f"{repository} has no {file_name}")
        for path in (cache_directory / "snapshots" / commit, cache_directory / "refs"):
            path.mkdir(parents=True, exist_ok=True)
        if not revision:
            (cache_directory / "refs/main").write_text(commit)
        return shutil.copy(directories[commit] / file_name, cache_directory / "snapshots" / commit)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache_directory.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_file)
    return directories


def embed_caption(embedder):
    return embedder.encoder.encode_captions(embedder.tokenizer(["a cat"]))()


@pytest.mark.parametrize("model_fixture", ["tiny_model", "tiny_siglip"])
def test_downloaded_model_loads_offline(commits, request, model_fixture):
    directory = commits[FIRST_COMMIT] = request.getfixturevalue(model_fixture)
    assert scanner.download(NAME).parent.name == FIRST_COMMIT
    commits.clear()
    actual = embed_caption(Embedder(resolve_model(NAME), CPU, 1))
    assert torch.equal(actual, embed_caption(create_embedder(directory)))


@pytest.mark.parametrize("name", [NAME, None])
def test_stored_spec_keeps_its_commit(commits, tmp_path, tiny_siglip, tiny_model, name):
    commits[FIRST_COMMIT] = tiny_siglip
    spec = resolve_model(NAME)
    commits[SECOND_COMMIT] = tiny_model
    shutil.rmtree(tmp_path / "cache")
    assert resolve_model(NAME).revision == SECOND_COMMIT
    actual = embed_caption(Embedder(select_model(name, None, spec), CPU, 1))
    assert torch.equal(actual, embed_caption(create_embedder(tiny_siglip)))


def test_logit_scale_is_read_from_a_pickled_checkpoint(commits, tmp_path, tiny_siglip):
    directory = commits[FIRST_COMMIT] = shutil.copytree(tiny_siglip, tmp_path / "model")
    path = directory / "open_clip_model.safetensors"
    torch.save(load_file(path), directory / "open_clip_pytorch_model.bin")
    path.unlink()
    assert resolve_model(NAME).logit_scale == pytest.approx(TINY_SIGLIP_LOGIT_SCALE, rel=0.2)


def test_pinned_repository_resolves_to_the_pinned_model():
    for name in ("hf-hub:timm/ViT-B-16-SigLIP2", "ViT-B-16-SigLIP2:webli"):
        assert resolve_model(name) is PINNED_MODELS["ViT-B-16-SigLIP2"]


def test_invalid_hub_model_is_refused(commits, tmp_path):
    commits[FIRST_COMMIT] = tmp_path
    with pytest.raises(RefusedError, match="must have the form hf-hub:OWNER/REPOSITORY"):
        resolve_model("hf-hub:model")
    with pytest.raises(RefusedError, match="must be an open_clip model"):
        resolve_model(NAME)
    for file_name in ("open_clip_config.json", "open_clip_model.safetensors"):
        (tmp_path / file_name).write_text("[]")
    with pytest.raises(RefusedError, match="Cannot read model_cfg"):
        resolve_model(NAME)
