"""Converts between images and embeddings for `shardscan slerp`.

Shape suffixes: S interpolation steps, D embedding dimensions.
"""

import logging
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image

from scanner.analysis.image_file import read_image_file
from scanner.analysis.row_lookup import find_image_by_id, read_rows
from scanner.analysis.similar.nearest import find_nearest_rows
from scanner.analysis.thumbnails import fetch_thumbnails
from scanner.analysis.wclip.slerp_figure import TILE_PIXELS
from scanner.analysis.wclip.slerp_metrics import compute_norm_drift
from scanner.checks.reference.store import Reference
from scanner.errors import RefusedError
from scanner.geometry import Space, angle
from scanner.runs.loading import require_embeddings, resolve_reference_directory, warn_if_unfinished
from scanner.runs.run import Run
from scanner.schema import Floats
from scanner.storage.location import Location, PathLike
from scanner.utils.progress import track_progress
from scanner.utils.text import format_count

if TYPE_CHECKING:
    from scanner.models.clip.query_embedding import QueryEmbedder
    from scanner.models.diffusion.unclip import UnclipDecoder

logger = logging.getLogger(__name__)

WHITENED_SPACE = "W-CLIP"
RAW_SPACE = "raw CLIP"
MAX_ENDPOINT_IMAGE_SIZE = 1_024
# In raw space, resizing moves an embedding by far less than this, and other weights by more.
MAX_SAME_MODEL_DEGREES = 25


class Endpoint(NamedTuple):
    """One of the two input images. `image` is None if a row's input data has changed."""

    embedding_D: Floats
    image: Image.Image | None


class StepImage(NamedTuple):
    """The image of an interpolation step. A generated image has no `row_id` or `cosine`."""

    image: Image.Image | None
    row_id: str | None = None
    cosine: float | None = None


class SlerpContext:
    """The run, the reference and the models of an interpolation. Models are loaded on first use.

    Args:
        run: The run that supplies the reference and the nearest rows, if any.
        reference_path: The reference to use if `run` is None.

    Attributes:
        space: The reference's image space.

    Raises:
        ShardscanError: `run` has no scored rows, or the reference cannot be read or has no image
            whitening.
    """

    def __init__(self, run: Run | None, reference_path: PathLike | None) -> None:
        if run and not run.state.progress.manifest_name:
            raise RefusedError(f"{run.directory} has no scored rows yet. Finish its scan first.")
        if run:
            warn_if_unfinished(run)
        self._run = run
        self._reference = Reference.load(
            run.reference_directory if run else resolve_reference_directory(reference_path)
        )
        self.space = Space.from_reference(self._reference)

    def load_endpoints(self, *paths_or_ids: PathLike) -> list[Endpoint]:
        """Load the image and the raw embedding of each image file or row id.

        Raises:
            RefusedError: An argument is neither a usable image file nor the id of a usable image.
        """
        # Resolve every argument first, so that a bad one fails before the model is loaded.
        resolved_inputs = [self._resolve_input(path_or_id) for path_or_id in paths_or_ids]
        return [
            resolved
            if isinstance(resolved, Endpoint)
            else Endpoint(self._embed_image(resolved), resolved)
            for resolved in resolved_inputs
        ]

    def find_nearest_images(
        self, points_by_space: Mapping[str, Floats]
    ) -> dict[str, list[StepImage]]:
        """Find the run's nearest row to each point, by the cosine in that point's space.

        Args:
            points_by_space: Raw embeddings of shape (S, D), for WHITENED_SPACE and RAW_SPACE.

        Raises:
            RefusedError: The run has no embeddings, or no usable image.
        """
        run = self._run
        assert run
        records_by_space, cosines_by_space = {}, {}
        for space_name, points_SD in points_by_space.items():
            whitening = self.space.whitening if space_name == RAW_SPACE else None
            neighbors = find_nearest_rows(
                run, "image", self.space.whiten(points_SD), 1, undo_whitening=whitening
            )
            if not neighbors:
                raise RefusedError(f"{run.directory} has no usable image to show.")
            records_by_space[space_name] = read_rows(run, neighbors)
            cosines_by_space[space_name] = neighbors["cosine"].to_pylist()

        image_keys = {
            record.image_key for records in records_by_space.values() for record in records
        }
        thumbnails = fetch_thumbnails(run, image_keys, 2 * TILE_PIXELS)
        if missing_count := len(image_keys) - len(thumbnails):
            logger.warning(
                "The strip omits %s: the input data has changed since the scan or is unavailable.",
                format_count(missing_count, "image"),
            )
        return {
            space_name: [
                StepImage(thumbnails.get(record.image_key), record.id, cosine)
                for record, cosine in zip(records, cosines_by_space[space_name], strict=True)
            ]
            for space_name, records in records_by_space.items()
        }

    def load_decoder(self, pipeline_name: str, source: Endpoint) -> "UnclipDecoder":
        """Load a Stable unCLIP pipeline, and warn if its CLIP model is not the reference's.

        Args:
            pipeline_name: A hub name or a directory.
            source: The image on which the two CLIP models are compared.

        Raises:
            RefusedError: The pipeline cannot be loaded, or has another embedding size.
        """
        from scanner.models.diffusion.unclip import UnclipDecoder

        logger.info("Decoder: %s.", pipeline_name)
        decoder = UnclipDecoder(pipeline_name, self.space.dimensions)
        if source.image:
            degrees = angle(decoder.embed_image(source.image), source.embedding_D)
            if degrees > MAX_SAME_MODEL_DEGREES:
                logger.warning(
                    "The decoder's CLIP model and %s embed A %.0f° apart, so the decoder was "
                    "trained for different weights, and its images will not be meaningful.",
                    self._reference.model.name,
                    degrees,
                )
        return decoder

    def generate_images(
        self, decoder: "UnclipDecoder", points_by_space: Mapping[str, Floats], seed: int
    ) -> dict[str, list[StepImage]]:
        """Generate an image from each point, with one `seed`, so that only the embeddings vary."""
        images_by_space: dict[str, list[StepImage]] = {name: [] for name in points_by_space}
        total = sum(map(len, points_by_space.values()))
        with track_progress("Generating", completed=0, total=total, unit="images") as progress:
            progress.advance(0)
            for space_name, points_SD in points_by_space.items():
                for point_D in points_SD:
                    image = decoder.generate_image(point_D, seed)
                    images_by_space[space_name].append(StepImage(image))
                    progress.advance(1)
        return images_by_space

    def measure_norm_drift(
        self, decoder: "UnclipDecoder", source: Endpoint, iteration_count: int, seed: int
    ) -> dict[str, list[float]]:
        """Regenerate `source` `iteration_count` times, without and with rescaling.

        Returns:
            The whitened norms of the two series, under the keys "as generated" and "rescaled".
        """
        embedder = self._embedder  # Load the model before the progress display starts.
        total = 2 * iteration_count
        with track_progress("Repeating", completed=0, total=total, unit="images") as progress:
            progress.advance(0)

            def regenerate_embedding(embedding_D: Floats, iteration: int) -> Floats:
                image = decoder.generate_image(embedding_D, seed + iteration)
                next_embedding_D: Floats = embedder.embed_images([image])[0]
                progress.advance(1)
                return next_embedding_D

            return {
                label: compute_norm_drift(
                    self.space,
                    source.embedding_D,
                    regenerate_embedding,
                    iteration_count,
                    rescale=rescale,
                )
                for label, rescale in (("as generated", False), ("rescaled", True))
            }

    @cached_property
    def _embedder(self) -> "QueryEmbedder":
        from scanner.models.clip.query_embedding import QueryEmbedder

        logger.info("Model: %s.", self._reference.model)
        return QueryEmbedder(self._reference.model)

    def _embed_image(self, image: Image.Image) -> Floats:
        embedding_D: Floats = self._embedder.embed_images([image])[0]
        return embedding_D

    def _resolve_input(self, path_or_id: PathLike) -> Endpoint | Image.Image:
        """Return the endpoint for a row id, or the decoded image for a file."""
        run = self._run
        # Ids take precedence: an id can be a URL, and URLs from the data must never be fetched.
        is_possible_id = run and run.embeddings_directory and isinstance(path_or_id, str)
        if run and is_possible_id and (match := find_image_by_id(run, str(path_or_id))):
            image_key, whitened_D = match
            image = fetch_thumbnails(run, [image_key], MAX_ENDPOINT_IMAGE_SIZE).get(image_key)
            return Endpoint(self.space.unwhiten(whitened_D), image)
        if run and not Location.parse(path_or_id).exists():
            require_embeddings(run)
            raise RefusedError(
                f"{path_or_id} is neither an image file nor an id in {run.directory}."
            )
        return read_image_file(path_or_id)
