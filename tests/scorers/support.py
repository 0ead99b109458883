"""Source code of custom scorers, which tests write to files."""

import re

from tests.support import REPOSITORY_ROOT

EXAMPLE_NAME = "shop_scorers:ProductPhoto"
SCORER_TEMPLATE = """\
import pyarrow as pa
from scanner import OutputColumn, Scorer

class Length(Scorer):
    modality = "caption"
    columns = [OutputColumn("caption_length", "The caption's length.", pa.int64())]

    def score(self, batch):
        return {{"caption_length": [len(text) for text in batch.captions]}}

{}
"""


def write_scorer(directory, class_body="", module_name="user_scorers"):
    """Write a valid scorer with `class_body` as its last line, and return its MODULE:CLASS."""
    (directory / f"{module_name}.py").write_text(SCORER_TEMPLATE.format(f"    {class_body}"))
    return f"{module_name}:Length"


def read_documented_example(language):
    """Return the first code block in `language` of docs/custom-scorers.md."""
    document = (REPOSITORY_ROOT / "docs/custom-scorers.md").read_text()
    return re.search(f"```{language}\n(.*?)```", document, re.DOTALL)[1]


def write_documented_example(directory):
    (directory / "shop_scorers.py").write_text(read_documented_example("python"))
