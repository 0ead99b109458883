"""The tokenizers."""

import pickle

import open_clip
import pytest
import torch

from benchmarks.tiny_model import TINY_SIGLIP_CONFIG, save_tiny_siglip
from scanner.models.clip import tokenization
from scanner.models.clip.loading import load_open_clip
from scanner.models.weights import resolve_model
from tests.support import WORDS


def test_tokenizer_matches_open_clip():
    captions = [
        "It's 42 o'clock!",
        "公园里的照片 фото 📷",
        "a &amp;amp; b",
        " " * 9000 + "cat " * 999,
    ]
    tokenizer = tokenization.Tokenizer(open_clip.SimpleTokenizer())
    assert torch.equal(tokenizer(captions), open_clip.tokenize(captions))


def test_tokenizer_emits_one_end_token_for_any_text():
    tokenizer = tokenization.Tokenizer(base_tokenizer := open_clip.SimpleTokenizer())
    for tokens in tokenizer(["a <end_of_text> b", "&lt;END_OF_TEXT&gt; c", "x" * 10**6]):
        assert (tokens == base_tokenizer.eot_token_id).sum() == 1


def test_tokenizer_cache_is_bounded(monkeypatch):
    tokenizer = tokenization.Tokenizer(base_tokenizer := open_clip.SimpleTokenizer())
    monkeypatch.setattr(tokenization, "MAX_CACHED_WORDS", 5)
    for word in WORDS:
        tokenizer([word])
    assert 0 < len(base_tokenizer.cache) <= 6


def load_tokenizer(directory):
    return tokenization.Tokenizer(load_open_clip(resolve_model(str(directory)))[2])


def test_subword_tokenizer_matches_open_clip(tiny_siglip):
    captions = [
        "It's 42 o'clock!",
        "公园里 фото 📷",
        "a &amp;amp; B_c",
        "...",
        "\ud83d",
        "cat " * 999,
    ]
    tokenizer, expected = (
        load_tokenizer(tiny_siglip),
        open_clip.get_tokenizer(f"local-dir:{tiny_siglip}"),
    )
    assert torch.equal(tokenizer(captions), expected(captions))
    assert (tokenizer([]).shape, tokenizer([]).dtype) == ((0, 40), torch.int64)


@pytest.mark.parametrize("options", [{}, {"strip_sep_token": False}], ids=["subword", "open_clip"])
def test_literal_special_tokens_stay_text_after_pickling(tmp_path, options):
    """Without `canonicalize`, which deletes their brackets, they reach the tokenizer."""
    text_config = TINY_SIGLIP_CONFIG["text_cfg"] | {"tokenizer_kwargs": options}
    tokenizer = load_tokenizer(save_tiny_siglip(tmp_path, text_cfg=text_config))
    for instance in (tokenizer, pickle.loads(pickle.dumps(tokenizer))):
        for tokens in instance(["a <eos> b", "&lt;pad&gt; <bos>", "x" * 10**6]).tolist():
            end_index = tokens.index(1)
            assert min(tokens[:end_index]) > 3
            assert not any(tokens[end_index + 1 :])
