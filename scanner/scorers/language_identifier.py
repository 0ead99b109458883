"""Identifies the languages of a batch of captions, with py3langid's naive Bayes model.

py3langid walks its automaton of byte n-grams in Python, one text at a time. This module evaluates
the same model on a whole batch. Its decision adds a prior, and abstains on text in no language:

    logit = log-likelihood / √bytes + prior

Shape suffixes: N captions, B bytes of all captions, F n-grams, L languages.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from py3langid.langid import MODEL_FILE, LanguageIdentifier
from scipy.sparse import csr_array

MAX_CHARACTERS = 160  # the rest of a caption is ignored
MAX_NGRAM_BYTES = 6
SEPARATOR = b"\xff"  # is not valid in UTF-8, so it resets the automaton
# URLs, file names, handles, part numbers and emoji. RE2 would take 2 ms a call to compile \pS.
NON_WORD_PATTERN = r"([!-~]*[0-9_@/][!-~]*|[\x{2190}-\x{2bff}\x{fe0f}\x{1f000}-\x{1faff}]) *"
# The model's other three-letter classes have no ISO 639-1 code, and are not used.
CODES_BY_CLASS: dict[str, str | None] = {
    **dict.fromkeys(["wuu", "yue"], "zh"),
    **dict.fromkeys(["ary", "arz"], "ar"),
    "fuv": "ff",
    "gug": "gn",
    "kik": "ki",
    "uzs": "uz",
    "zxx": None,  # markup and identifiers
    "la": None,  # in a caption, lorem ipsum or a scientific name
}
# A few words fit many languages. Without a prior, 3 of 4 English class names get another one.
COMMON_LANGUAGES = "ar de es fr hi id it ja ko nl pl pt ru tr vi zh".split()  # noqa: SIM905
PRIORS = dict.fromkeys(COMMON_LANGUAGES, 1.25) | {"en": 4.5}
# Text in a language fits it far better than the tenth best one, which is unrelated.
UNRELATED_RANK = 10
MIN_MARGIN_PER_BYTE = 0.55
# ASCII that was decoded as UTF-16 becomes rare Chinese characters, which match few n-grams.
MIN_CHINESE_NGRAMS_PER_BYTE = 0.68
NGRAM_COUNT_TOLERANCE = 4


class BatchLanguageIdentifier:
    """py3langid's model, as arrays. Loading takes half a second, and about 100 MB."""

    def __init__(self) -> None:
        model = LanguageIdentifier.from_model_file(MODEL_FILE)
        codes = [CODES_BY_CLASS.get(name, name) for name in model.nb_classes]
        indices = [index for index, code in enumerate(codes) if code is None or len(code) == 2]
        self._codes = np.array(codes, object)[indices]
        self._priors_L = np.array([PRIORS.get(model.nb_classes[i], 0) for i in indices], np.float32)
        self._weights_FL = model.nb_ptc.take(indices, axis=1).astype(np.float32)
        self._biases_L = model.nb_pc[indices]
        self._transitions = np.asarray(model.tk_nextmove)
        self._transition_offsets = np.asarray(model.tk_row, np.int32) * 256
        self._ngram_indices = np.asarray(model.tk_output, np.int32)  # by state; -1 for none

    def identify_languages(self, captions: Sequence[str]) -> pa.Array:
        """Return each caption's ISO 639-1 code, or NULL if no language fits it."""
        texts = pa.array([caption[:MAX_CHARACTERS] for caption in captions], pa.string())
        texts = pc.replace_substring_regex(pc.utf8_lower(texts), NON_WORD_PATTERN, "")
        texts = pc.utf8_trim_whitespace(pc.utf8_normalize(texts, "NFC"))
        byte_counts_N = np.maximum(pc.binary_length(texts).to_numpy(), 1).astype(np.float32)
        counts_NF = self.count_ngrams(texts)
        ngram_counts_N = counts_NF.sum(1)
        counts_NF.data = np.log1p(counts_NF.data)
        logits_NL = counts_NF @ self._weights_FL + self._biases_L
        logits_NL = logits_NL / np.sqrt(byte_counts_N)[:, None] + self._priors_L
        sorted_NL = np.sort(logits_NL)
        margins_N = (sorted_NL[:, -1] - sorted_NL[:, -UNRELATED_RANK]) / np.sqrt(byte_counts_N)
        codes_N = self._codes[logits_NL.argmax(1)]
        # The prior alone makes a text English, so it only has to have a letter.
        has_evidence_N = np.where(
            codes_N == "en", pc.match_substring_regex(texts, "[a-z]"), ngram_counts_N > 0
        )
        is_misdecoded_N = (codes_N == "zh") & (
            ngram_counts_N < MIN_CHINESE_NGRAMS_PER_BYTE * byte_counts_N - NGRAM_COUNT_TOLERANCE
        )
        is_known_N = has_evidence_N & ~is_misdecoded_N & (margins_N >= MIN_MARGIN_PER_BYTE)
        return pa.array(codes_N, pa.string(), mask=~is_known_N)

    def count_ngrams(self, texts: pa.Array) -> csr_array:
        """Return how often each text has each of the model's n-grams."""
        encoded_texts = texts.cast(pa.binary()).to_pylist()
        bytes_B = np.frombuffer(SEPARATOR.join([*encoded_texts, b""]), np.uint8)
        # A state depends only on the last MAX_NGRAM_BYTES bytes, so all positions advance at once.
        states_B: NDArray[np.integer] = np.zeros(len(bytes_B), np.int32)
        for _ in range(MAX_NGRAM_BYTES):
            offsets_B = self._transition_offsets.take(np.roll(states_B, 1))
            states_B = self._transitions.take(offsets_B + bytes_B)
        ngram_indices_B = self._ngram_indices.take(states_B)
        positions = np.flatnonzero(ngram_indices_B >= 0)
        row_ends = positions.searchsorted(np.flatnonzero(bytes_B == SEPARATOR[0]))
        counts_NF = csr_array(
            (np.ones(len(positions), np.float32), ngram_indices_B[positions], np.r_[0, row_ends]),
            shape=(len(texts), len(self._weights_FL)),
        )
        counts_NF.sum_duplicates()
        return counts_NF
