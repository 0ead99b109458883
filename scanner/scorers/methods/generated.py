"""Scores whether an image comes from a generative model. That is no defect, so it sets no flag."""

from scanner.scorers.base import Scorer, ScorerModel
from scanner.scorers.batch import ScorerBatch
from scanner.scorers.heads import compute_log_odds, load_classifier
from scanner.scorers.output_columns import ColumnValues, OutputColumn

PROMPTS = {
    "real": ["a photo", "a painting", "a drawing", "a product photo"],
    "generated": ["an AI-generated image", "digital art made with Midjourney or Stable Diffusion"],
}


class GeneratedScorer(Scorer):
    """Computes `generated_probability`."""

    modality = "image"
    uses_pixels = False
    columns = (
        OutputColumn("generated_probability", "How likely a generative model made the image."),
    )

    def load(self, model: ScorerModel) -> None:
        self._classify = load_classifier(model, "generated", PROMPTS)

    def score(self, batch: ScorerBatch) -> dict[str, ColumnValues]:
        return {"generated_probability": compute_log_odds(self._classify(batch)).sigmoid()}


SCORERS = [GeneratedScorer()]
