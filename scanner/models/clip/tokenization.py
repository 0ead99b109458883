"""Converts captions to token ids. No text in a caption becomes a special token."""

import json
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import open_clip
import regex
import tokenizers
import torch
from open_clip.tokenizer import DEFAULT_CONTEXT_LENGTH, HFTokenizer, get_clean_fn
from torch import Tensor

from scanner.models.weights import TOKENIZER_CONFIG_FILE, TOKENIZER_FILE

MAX_CAPTION_CHARACTERS = 2_000  # far beyond any model's context length
# CLIP's word pattern with two changes. It omits the special tokens, which a caption could
# otherwise contain literally, and it limits the word length, in which BPE's time is quadratic.
WORD_PATTERN = regex.compile(
    r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}{1,200}|\p{N}|[^\s\p{L}\p{N}]{1,200}", regex.IGNORECASE
)
MAX_CACHED_WORDS = 100_000
_TOKENIZER_LOCK = threading.Lock()  # the cache must not be cleared while another thread reads it


class SubwordTokenizer:
    """Computes the tokens of open_clip's `HFTokenizer` from local files, without `transformers`.

    Args:
        directory: Contains `TOKENIZER_FILE` and `TOKENIZER_CONFIG_FILE`.
        text_config: The model's `text_cfg`.
    """

    def __init__(self, directory: Path, text_config: Mapping[str, Any]) -> None:
        self._directory, self._text_config = directory, text_config
        options = text_config.get("tokenizer_kwargs", {})
        self._clean_text = get_clean_fn(options.get("clean", "whitespace"))
        self.context_length = length = text_config.get("context_length", DEFAULT_CONTEXT_LENGTH)
        pad_token = json.loads((directory / TOKENIZER_CONFIG_FILE).read_bytes())["pad_token"]
        if isinstance(pad_token, dict):
            pad_token = pad_token["content"]
        self._backend = backend = tokenizers.Tokenizer.from_file(str(directory / TOKENIZER_FILE))
        backend.encode_special_tokens = True  # as ordinary text
        backend.enable_truncation(length)
        backend.enable_padding(pad_id=backend.token_to_id(pad_token), length=length)

    def __reduce__(self) -> tuple[Any, ...]:
        # The backend's own pickle has tens of megabytes, and omits `encode_special_tokens`.
        return type(self), (self._directory, self._text_config)

    def __call__(self, captions: Sequence[str]) -> Tensor:
        """Return one row of token ids for each caption, padded to the context length."""
        # `encode_batch` would start a thread on each of the machine's cores.
        rows = [self._backend.encode(self._clean_text(caption)).ids for caption in captions]
        return torch.tensor(rows)


class Tokenizer:
    """A thread-safe tokenizer with bounded time for each caption and a bounded word cache.

    Args:
        tokenizer: A `SubwordTokenizer`, or one of open_clip's, which is modified in place.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._cache: dict[str, str] = {}
        if isinstance(tokenizer, open_clip.SimpleTokenizer):
            tokenizer.pat = WORD_PATTERN
            tokenizer.cache = self._cache
        elif isinstance(tokenizer, HFTokenizer):
            tokenizer.tokenizer.split_special_tokens = True

    def __call__(self, captions: Sequence[str]) -> Tensor:
        """Return one row of token ids for each caption, padded to the context length."""
        if not captions:  # an `HFTokenizer` raises on an empty list
            return torch.empty(0, self._tokenizer.context_length, dtype=torch.int64)
        with _TOKENIZER_LOCK:
            if len(self._cache) > MAX_CACHED_WORDS:
                self._cache.clear()
            return cast(Tensor, self._tokenizer([*map(_truncate_caption, captions)]))


def _truncate_caption(caption: str) -> str:
    if len(caption) <= MAX_CAPTION_CHARACTERS:
        return caption
    words = caption.split(maxsplit=MAX_CAPTION_CHARACTERS)[:MAX_CAPTION_CHARACTERS]
    return " ".join(words)[:MAX_CAPTION_CHARACTERS]
