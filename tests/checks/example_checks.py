"""A module for `scanner/checks/methods/` with one check of each kind, for test_new_check.py."""

from scanner.checks.base import Check, OutputColumn, Score


class PortraitPanoramaRule(Check):
    """A pair rule without parameters."""

    name = "portrait_panorama"
    modality = "pair"
    reasons = {"pair_portrait_panorama": "The caption says panorama, but the image is portrait."}  # noqa: RUF012
    output_columns = (OutputColumn("pair_aspect_ratio", "The image's width over its height."),)
    is_rule = True

    def score(self, params, inputs):
        batch = inputs.batch
        says_panorama_N = batch.to_bool_tensor(["panorama" in text for text in batch.captions])
        is_portrait_N = self.compute_columns(params, inputs)["pair_aspect_ratio"] < 1
        return [Score("pair_portrait_panorama", says_panorama_N & is_portrait_N)]

    def compute_columns(self, params, inputs):
        width_N, height_N = map(inputs.batch.get_float_column, ("width", "height"))
        return {"pair_aspect_ratio": width_N / height_N}


class ImageWidthCheck(Check):
    """A statistical check without parameters, which needs only calibration."""

    name = "width"
    modality = "image"
    reasons = {"image_very_wide": "The image has an unusually large width."}  # noqa: RUF012
    required_modalities = ("image",)

    def score(self, params, inputs):
        return [Score("image_very_wide", inputs.batch.get_float_column("width"))]


class CaptionLengthCheck(Check):
    """A statistical check with fitted parameters."""

    name = "caption_length"
    modality = "caption"
    reasons = {"caption_verbose": "The caption is unusually long."}  # noqa: RUF012
    output_columns = (OutputColumn("caption_length_ratio", "Length over the median length."),)
    required_modalities = ("caption",)

    def fit(self, inputs):
        return {"median": measure_captions(inputs)[inputs.inlier_masks["caption"]].median()}

    def score(self, params, inputs):
        return [Score("caption_verbose", measure_captions(inputs) / params["median"])]

    def compute_columns(self, params, inputs):
        return {"caption_length_ratio": measure_captions(inputs) / params["median"]}


class NeverFittedCheck(ImageWidthCheck):
    """A check that every fit omits."""

    name = "never_fitted"

    def fit(self, inputs):
        return {}


class ClassDependentCheck(ImageWidthCheck):
    """A check that does not apply to a reference without `--classes`."""

    name = "class_dependent"
    required_metrics = ("mcm",)


def measure_captions(inputs):
    import torch

    lengths = [*map(len, inputs.batch.captions)]
    return torch.tensor(lengths, dtype=torch.float64, device=inputs.batch.device)


CHECKS = [
    PortraitPanoramaRule(),
    ImageWidthCheck(),
    CaptionLengthCheck(),
    NeverFittedCheck(),
    ClassDependentCheck(),
]
