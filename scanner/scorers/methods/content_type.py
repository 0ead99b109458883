"""Names the kind of image. It sets no flag, and determines which checks apply to a row."""

import pyarrow as pa

from scanner.scorers.base import Scorer, ScorerModel
from scanner.scorers.batch import ScorerBatch
from scanner.scorers.heads import load_classifier
from scanner.scorers.output_columns import ColumnValues, OutputColumn

PROMPTS = {
    "photo": ["a photo", "a photo of a person", "a product photo", "a photo of a place"],
    "illustration": ["an illustration", "a painting", "a cartoon", "a drawing"],
    "screenshot": ["a screenshot of an application", "a screenshot of a web page"],
    "chart": ["a chart", "a graph of data"],
    "document": ["a scanned document", "a receipt", "a page of text"],
    "logo": ["a logo", "an icon"],
    "meme": ["a meme"],
    "placeholder": ["a placeholder that says no image available", "a blank image"],
}
CONTENT_TYPES = tuple(PROMPTS)


class ContentTypeScorer(Scorer):
    """Computes `content_type`."""

    modality = "image"
    uses_pixels = False
    columns = (OutputColumn("content_type", f"One of {', '.join(CONTENT_TYPES)}.", pa.string()),)

    def load(self, model: ScorerModel) -> None:
        self._classify = load_classifier(model, "content_type", PROMPTS)

    def score(self, batch: ScorerBatch) -> dict[str, ColumnValues]:
        indices_N = self._classify(batch).argmax(1).cpu().numpy()
        return {"content_type": pa.array(CONTENT_TYPES).take(indices_N)}


SCORERS = [ContentTypeScorer()]
