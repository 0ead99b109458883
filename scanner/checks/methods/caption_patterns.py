"""Rules that match uninformative captions by regular expression.

empty       null; no letter, digit or symbol; or a serialized null value, such as "NaN"
file name   a path or URL; a few words with an image extension; a camera's file name; a hash
"""

from collections.abc import Mapping

import regex

from scanner.checks.base import Check, CheckInputs, Score
from scanner.checks.tensors import TensorDict

MAX_FILE_NAME_LENGTH = 1_000
EMPTY_PATTERN = regex.compile(
    r"[^\p{L}\p{N}\p{So}]*+(null|none|nan|n/a|<na>|undefined|\\n)?[^\p{L}\p{N}\p{So}]*+",
    regex.IGNORECASE,
)
FILE_NAME_PATTERN = regex.compile(
    r"""
    (\S++\ ){0,5} \S+ \.(jpe?g|png|gif|webp|bmp|tiff?|avif|hei[cf]|svg|jfif) (\?\S*)?
    | (https?|s3|gs|file)://\S++
    | (_?(img|dsc[fn]?|dcim|pxl|dji|mg|gopr|pict?|image|photo|scan) [-_\ ]? | p)
      \d{3} [\w\-]*+ (\ ?\(\d+\))?
    | (screen\ ?shot|whatsapp\ image) [-_\ ] \d ([\d\-_.:()\ ]|at|[ap]m)*+
    | (?=.*\d) [0-9a-f][0-9a-f_\-]{15,}+ [a-z]?
    """,
    regex.IGNORECASE | regex.VERBOSE,
)


class CaptionPatternCheck(Check):
    """Flags empty captions and file names. A shard without a caption column is exempt."""

    name = "caption_patterns"
    modality = "caption"
    reasons: Mapping[str, str] = {
        "caption_empty": "The caption is missing, blank, or a word such as “null”.",
        "caption_file_name": "The caption is a file name, a URL or a hash.",
    }
    is_rule = True

    def score(self, params: TensorDict, inputs: CheckInputs) -> list[Score]:
        batch = inputs.batch
        is_empty = [bool(EMPTY_PATTERN.fullmatch(caption)) for caption in batch.captions]
        is_file_name = [
            len(caption) <= MAX_FILE_NAME_LENGTH and bool(FILE_NAME_PATTERN.fullmatch(caption))
            for caption in batch.captions
        ]
        expects_caption_N = batch.to_bool_tensor(batch.table["expects_caption"].to_numpy())
        return [
            Score("caption_empty", batch.to_bool_tensor(is_empty) & expects_caption_N),
            Score("caption_file_name", batch.to_bool_tensor(is_file_name)),
        ]


CHECKS = [CaptionPatternCheck()]
