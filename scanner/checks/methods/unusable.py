"""Reports the images and captions that could not be read or decoded."""

from collections.abc import Mapping

from scanner.checks.base import Check, CheckInputs, Score
from scanner.checks.tensors import TensorDict
from scanner.schema import Status


class UnusableValueCheck(Check):
    """Converts a row's status to the reason `image_STATUS`, or else reports its caption's error."""

    name = "image_decoding"
    modality = None
    reasons: Mapping[str, str] = {
        "image_missing": "The row has no image.",
        "image_empty": "The image has zero bytes.",
        "image_not_found": "The image file that the row refers to does not exist.",
        "image_outside_root": "The path is outside the data's directories, and was not read.",
        "image_url": "The image is a URL, which a scan does not fetch.",
        "image_not_an_image": "The bytes are in no known image format, such as an HTML error page.",
        "image_truncated": "The image file is truncated.",
        "image_corrupt": "The image file cannot be decoded.",
        "image_too_large": "The image has too many pixels or bytes to decode.",
        "image_unreadable": "The row could not be read from its shard.",
        "image_crashed": "The row repeatedly crashed its worker.",
        "image_not_finite": "The model's output for the image is not finite.",
        "caption_too_long": "The caption is over 1 MiB, and was not read.",
        "caption_not_utf8": "The caption's bytes are not valid UTF-8.",
    }
    is_rule = True

    def score(self, params: TensorDict, inputs: CheckInputs) -> list[Score]:
        import pyarrow.compute as pc

        batch, scores = inputs.batch, []
        for column_name, prefix in (("status", "image_"), ("caption_fault", "")):
            column = batch.table[column_name].fill_null(Status.OK.value)
            for value in sorted({*column.unique().to_pylist()} - {Status.OK}):
                scores.append(Score(prefix + value, batch.to_bool_tensor(pc.equal(column, value))))
        return scores


CHECKS = [UnusableValueCheck()]
