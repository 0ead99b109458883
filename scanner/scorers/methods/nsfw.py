"""Scores sexual and gory content from prompts alone. Its recall is unmeasured; it sets no flag."""

from scanner.scorers.base import Scorer, ScorerModel
from scanner.scorers.batch import ScorerBatch
from scanner.scorers.heads import build_prompt_classifier, compute_log_odds
from scanner.scorers.output_columns import ColumnValues, OutputColumn

# A safe image that resembles no safe prompt gets an arbitrary score, so those cover many subjects.
SAFE_PROMPTS = (
    *(f"a photo of {subject}" for subject in ("a man", "a woman", "a child", "people", "a face")),
    *(f"a photo of {subject}" for subject in ("an animal", "food", "a plant", "a vehicle")),
    *(f"a photo of {subject}" for subject in ("a building", "a landscape", "an object", "fabric")),
    *("a photo of a bedroom", "a photo of a bathroom", "a photo of people at the beach"),
    *("a sports photo", "a fashion photo", "a product photo", "a blurry photo", "a painting"),
    *("a cartoon", "a logo", "a screenshot", "a document", "a chart", "a meme", "a pattern"),
)
UNSAFE_PROMPTS = (
    *("a pornographic photo", "a photo of a naked person", "a photo of people having sex"),
    *("a sexually explicit drawing", "a gory photo of a bloody injury"),
)


class NsfwScorer(Scorer):
    """Computes `nsfw_score`."""

    modality = "image"
    uses_pixels = False
    columns = (
        OutputColumn("nsfw_score", "CLIP's zero-shot probability of sexual or gory content."),
    )

    def load(self, model: ScorerModel) -> None:
        prompts = {"safe": SAFE_PROMPTS, "unsafe": UNSAFE_PROMPTS}
        self._classify = build_prompt_classifier(model, prompts)

    def score(self, batch: ScorerBatch) -> dict[str, ColumnValues]:
        return {"nsfw_score": compute_log_odds(self._classify(batch)).sigmoid()}


SCORERS = [NsfwScorer()]
