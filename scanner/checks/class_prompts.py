"""The text prompts for zero-shot classification and negative labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

WORDNET_DIRECTORY = Path(__file__).parent / "wordnet"
# MCM uses only the first, as published. The other metrics use the mean embedding of all.
PROMPT_TEMPLATES = (
    "a photo of a {}.",
    "the nice {}.",
    "{}",
    "a bad photo of the {}.",
    "a photo of the large {}.",
    "a photo of the small {}.",
    "itap of a {}.",
    "art of the {}.",
)
NEGATIVE_TEMPLATE = "the nice {}."
# As in CSP, an adjective with a superclass noun is a concept that many kinds of image match.
SUPERCLASS_NOUNS = (
    *("area", "creature", "environment", "item", "landscape", "object", "pattern"),
    *("place", "scene", "space", "structure", "thing", "view", "vista"),
)


class ClassEmbeddings(NamedTuple):
    """The text embeddings that a fit with `--classes` needs.

    Attributes:
        prompts_KCD: The embeddings of `build_class_prompts`: K templates for each of C classes.
        candidates: The embeddings of `build_candidate_prompts`, under the same keys.
    """

    prompts_KCD: NDArray[Any]
    candidates: dict[str, NDArray[Any]]


def build_class_prompts(classes: Sequence[str]) -> list[str]:
    """Return each template filled with each class name, ordered by template and then by class."""
    return [
        template.format(name.replace("_", " ")) for template in PROMPT_TEMPLATES for name in classes
    ]


def build_candidate_prompts() -> dict[str, list[str]]:
    """Return the prompts from which a fit selects its negative labels, by part of speech."""
    nouns, adjectives = (
        (WORDNET_DIRECTORY / name).read_text().splitlines()
        for name in ("nouns.txt", "adjectives.txt")
    )
    adjective_phrases = (
        f"{adjective} {SUPERCLASS_NOUNS[index % len(SUPERCLASS_NOUNS)]}"
        for index, adjective in enumerate(adjectives)
    )
    return {
        "nouns": [*map(NEGATIVE_TEMPLATE.format, nouns)],
        "adjectives": [*map(NEGATIVE_TEMPLATE.format, adjective_phrases)],
    }
