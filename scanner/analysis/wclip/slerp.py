"""`shardscan slerp`: full-circle interpolation of two images, in whitened and in raw CLIP space."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from scanner.analysis.wclip import slerp_figure
from scanner.analysis.wclip.figure_file import FigureFile
from scanner.analysis.wclip.slerp_context import (
    RAW_SPACE,
    WHITENED_SPACE,
    Endpoint,
    SlerpContext,
    StepImage,
)
from scanner.analysis.wclip.slerp_figure import Tile
from scanner.analysis.wclip.slerp_metrics import ImageMetrics, compute_image_metrics
from scanner.errors import RefusedError
from scanner.geometry import angle, circle
from scanner.runs.loading import open_run
from scanner.schema import Floats
from scanner.storage.location import PathLike
from scanner.utils.logging import log_to_stderr

OPPOSITE_DEGREES = 180.0
MAX_STEP_COUNT = 72
MAX_SEED = 2**32 - 1
MIN_ENDPOINT_DEGREES = 1  # The embeddings of one image on two devices differ by less than this.


@dataclass(frozen=True, kw_only=True)
class SlerpStep:
    """One point on an interpolation circle.

    Attributes:
        degrees: The angle from the source image.
        norm: The point's whitened norm.
        id: The id of the nearest row, or None if a decoder generated the image.
        cosine: The cosine similarity to that row, in the space of the circle.
    """

    degrees: float
    norm: float
    id: str | None = None
    cosine: float | None = None


@dataclass(frozen=True, kw_only=True)
class SlerpSummary:
    """The result of `slerp`.

    Attributes:
        strip: The path or URL of the saved figure.
        angles: The angle between the two images in degrees, keyed by "W-CLIP" and "raw CLIP".
        walks: The steps around each circle, with the same keys.
        measures: With a decoder, the metrics of each circle's image at 180°, with the same keys,
            and those of the source image as a baseline, with the key "A".
        drift: With `repeats`, the whitened norms under repeated generation, keyed by
            "as generated" and "rescaled".
    """

    strip: str
    angles: dict[str, float]
    walks: dict[str, list[SlerpStep]]
    measures: dict[str, ImageMetrics]
    drift: dict[str, list[float]]


def slerp(
    source: PathLike,
    target: PathLike,
    out: PathLike = "slerp.png",
    *,
    run: PathLike | None = None,
    reference: PathLike | None = None,
    steps: int = 12,
    decoder: PathLike | None = None,
    repeats: int = 0,
    seed: int = 0,
    quiet: bool = False,
) -> SlerpSummary:
    """Save a strip of images from the full circle through two images, whitened and raw.

    Args:
        source: Image A, at 0°: an image file, or the id of a row of `run`.
        target: Image B, in the same form.
        out: The figure to write: a .png, .jpg, .svg or .pdf file.
        run: The run that supplies the reference. Without `decoder`, each step shows its nearest
            row.
        reference: The reference to use instead of `run`. Requires `decoder`.
        steps: The number of evenly spaced angles, from 2 to 72. 180° is always included.
        decoder: The hub name or directory of a Stable unCLIP pipeline that generates each step.
        repeats: How many times to regenerate `source` from its own output, with and without
            rescaling, to measure the drift of the norm. Requires `decoder`.
        seed: The seed of the decoder's noise.
        quiet: Whether to suppress progress messages.

    Returns:
        The location of the figure, and the measurements of each step.

    Raises:
        ShardscanError: An argument is invalid, an image is unusable, the two images have the same
            embedding, or a model cannot be loaded.
    """
    _validate_options(run, reference, steps, decoder, repeats, seed)
    with log_to_stderr(quiet=quiet):
        figure_file = FigureFile(out)
        context = SlerpContext(None if run is None else open_run(run), reference)
        space = context.space
        source_endpoint, target_endpoint = context.load_endpoints(source, target)
        embeddings = (source_endpoint.embedding_D, target_endpoint.embedding_D)

        angles = {WHITENED_SPACE: space.angle(*embeddings), RAW_SPACE: angle(*embeddings)}
        if angles[WHITENED_SPACE] < MIN_ENDPOINT_DEGREES:
            raise RefusedError(
                f"The embeddings of A and B are less than {MIN_ENDPOINT_DEGREES}° apart, so they "
                "define no unique circle."
            )
        degrees_S = np.union1d(np.arange(steps) * 360 / steps, OPPOSITE_DEGREES)
        points_by_space = {
            WHITENED_SPACE: space.slerp(*embeddings, degrees_S),
            RAW_SPACE: circle(*embeddings, degrees_S),
        }

        metrics, norm_drift = {}, {}
        if decoder is None:
            images_by_space = context.find_nearest_images(points_by_space)
        else:
            unclip_decoder = context.load_decoder(str(decoder), source_endpoint)
            images_by_space = context.generate_images(unclip_decoder, points_by_space, seed)
            metrics = _measure_opposite_images(source_endpoint, images_by_space, degrees_S)
            if repeats:
                norm_drift = context.measure_norm_drift(
                    unclip_decoder, source_endpoint, repeats, seed
                )

        steps_by_space = {
            space_name: _build_steps(degrees_S, space.norm(points_SD), images_by_space[space_name])
            for space_name, points_SD in points_by_space.items()
        }
        target_title = f"B: {angles[WHITENED_SPACE]:.0f}°, raw {angles[RAW_SPACE]:.0f}°"
        figure = slerp_figure.draw_strip(
            [Tile(source_endpoint.image, "A: 0°"), Tile(target_endpoint.image, target_title)],
            {name: _build_tiles(degrees_S, images) for name, images in images_by_space.items()},
            norm_drift,
            space.dimensions,
        )
        figure_file.save_figure(figure)
    return SlerpSummary(
        strip=figure_file.location.url,
        angles=angles,
        walks=steps_by_space,
        measures=metrics,
        drift=norm_drift,
    )


def _validate_options(
    run: PathLike | None,
    reference: PathLike | None,
    step_count: int,
    decoder: PathLike | None,
    repeat_count: int,
    seed: int,
) -> None:
    if run is None and (decoder is None or reference is None):
        raise RefusedError(
            "Specify --run, whose rows illustrate the steps, or both --decoder and --reference."
        )
    if run is not None and reference is not None:
        raise RefusedError("A run has its own reference: specify --run or --reference, not both.")
    if not 2 <= step_count <= MAX_STEP_COUNT:
        raise RefusedError(f"--steps must be from 2 to {MAX_STEP_COUNT}, not {step_count}.")
    if repeat_count < 0:
        raise RefusedError(f"--repeats must be at least 0, not {repeat_count}.")
    if repeat_count and decoder is None:
        raise RefusedError("--repeats requires --decoder.")
    if not 0 <= seed <= MAX_SEED:
        raise RefusedError(f"--seed must be from 0 to {MAX_SEED}, not {seed}.")


def _measure_opposite_images(
    source: Endpoint, images_by_space: Mapping[str, Sequence[StepImage]], degrees_S: Floats
) -> dict[str, ImageMetrics]:
    opposite_index = int(degrees_S.searchsorted(OPPOSITE_DEGREES))
    images = {"A": source.image} | {
        space_name: step_images[opposite_index].image
        for space_name, step_images in images_by_space.items()
    }
    return {label: compute_image_metrics(image) for label, image in images.items() if image}


def _build_steps(
    degrees_S: Floats, norms_S: Floats, step_images: Sequence[StepImage]
) -> list[SlerpStep]:
    return [
        SlerpStep(degrees=float(degrees), norm=float(norm), id=row_id, cosine=cosine)
        for degrees, norm, (_, row_id, cosine) in zip(degrees_S, norms_S, step_images, strict=True)
    ]


def _build_tiles(degrees_S: Floats, step_images: Sequence[StepImage]) -> list[Tile]:
    return [
        Tile(image, f"{degrees:.0f}°" + ("" if cosine is None else f", cosine {cosine:.2f}"))
        for degrees, (image, _, cosine) in zip(degrees_S, step_images, strict=True)
    ]
