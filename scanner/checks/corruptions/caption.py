"""Synthetic caption corruptions. Each takes a caption and a random number generator."""

from collections.abc import Callable
from importlib.resources import files
from random import Random

CaptionCorruption = Callable[[str, Random], str]

PROSE_SENTENCES = files(__package__).joinpath("prose.txt").read_text("utf-8").splitlines()
SPAM_KEYWORDS = (  # noqa: SIM905
    "amazing, background, bargain, beautiful, bestseller, clipart, cool, coupon, cute, deals, "
    "design, desktop, discount, diy, fashion, follow, for sale, fun, gift, high resolution, hot, "
    "ideas, image, instagood, jpg, latest, love, low price, new, near me, offer, photo, "
    "photography, pics, png, premium, printable, quality, review, shipping, shop, stock, store, "
    "style, template, travel, trending, vector, viral, wholesale, 1080p, 2024"
).split(", ")
MIN_DISTINCT_WORDS_TO_SHUFFLE = 4


def shuffle_words(caption: str, rng: Random) -> str:
    """Shuffle the words. Return "" if there are too few for their order to matter."""
    words = rng.choice([caption, caption, caption.lower().rstrip(". ")]).split()[:60]
    if len(set(words)) < MIN_DISTINCT_WORDS_TO_SHUFFLE:
        return ""
    return " ".join(rng.sample(words, len(words)))


def generate_keyword_spam(caption: str, rng: Random) -> str:
    """Return a list of marketing keywords, mixed with some of the caption's words."""
    caption_words = [word.strip(".,") for word in caption.split()[:60] if len(word) > 3]
    keywords = rng.sample(SPAM_KEYWORDS, rng.randint(4, 14))
    keywords += rng.sample(caption_words, min(rng.randint(0, 5), len(caption_words)))
    rng.shuffle(keywords)
    separator = rng.choice([" ", " ", ", ", ", ", ",", " | ", " - ", "; ", " / ", " #"])
    text = separator.join(keywords)
    return rng.choice([text, text, text.title(), text.upper()])


def sample_prose(caption: str, rng: Random) -> str:
    """Return one or two sentences that describe no image."""
    return " ".join(rng.sample(PROSE_SENTENCES, rng.choice([1, 1, 1, 2])))


CAPTION_CORRUPTIONS_BY_REASON: dict[str, tuple[CaptionCorruption, ...]] = {
    "caption_scrambled": (shuffle_words,),
    "caption_keyword_spam": (generate_keyword_spam,),
    "caption_prose": (sample_prose,),
}
