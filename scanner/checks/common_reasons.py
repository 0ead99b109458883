"""The reasons that several modules refer to. The dictionaries are entries for `Check.reasons`."""

ABOVE_LARGEST_ERROR = "image_above_largest_error"
REVIEW_DROPPED = "review_dropped"
IMAGE_STRANGE = {"image_strange": "The image is an outlier relative to the reference."}
CAPTION_UNLIKELY = {"caption_unlikely": "The caption is an outlier relative to the reference."}
GENERIC_REASONS = frozenset(IMAGE_STRANGE | CAPTION_UNLIKELY)  # they name no specific defect
GENERIC_REASON_BY_MODALITY = {"image": "image_strange", "caption": "caption_unlikely"}
EXPOSURE_REASONS = {
    "image_too_dark": "The image is underexposed or black.",
    "image_washed_out": "The image is overexposed or has low contrast.",
    "image_placeholder": "The image looks blank, or like a “no image” placeholder.",
}
