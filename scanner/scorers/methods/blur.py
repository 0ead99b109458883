"""Scores defocus and camera shake. A sharp subject on a blurred background counts as sharp."""

from scanner.scorers.base import Scorer, ScorerModel
from scanner.scorers.batch import ScorerBatch
from scanner.scorers.heads import compute_log_odds, load_classifier, mask_small_images
from scanner.scorers.output_columns import ColumnValues, OutputColumn

PROMPTS = {
    "sharp": ["a sharp photo", "a clear, detailed image"],
    "blurred": ["a blurry photo", "an out-of-focus photo", "a photo with motion blur"],
}


class BlurScorer(Scorer):
    """Computes `blur_probability`."""

    modality = "image"
    uses_pixels = False
    columns = (OutputColumn("blur_probability", "How likely the image is defocused or shaken."),)

    def load(self, model: ScorerModel) -> None:
        self._classify = load_classifier(model, "blur", PROMPTS)

    def score(self, batch: ScorerBatch) -> dict[str, ColumnValues]:
        probabilities_N = compute_log_odds(self._classify(batch)).sigmoid()
        return {"blur_probability": mask_small_images(probabilities_N, batch)}


SCORERS = [BlurScorer()]
