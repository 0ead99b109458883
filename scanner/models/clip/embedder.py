"""Loads a model on the fastest execution path that agrees with open_clip's float32."""

import io
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from scanner.data.sample_images import SAMPLE_CAPTIONS, read_sample_image
from scanner.errors import RefusedError, describe_error
from scanner.models.clip.architectures import find_architecture
from scanner.models.clip.compilation import get_compile_errors
from scanner.models.clip.cuda_encoder import GPU_BATCH_SIZE
from scanner.models.clip.encoder import Encoder
from scanner.models.clip.execution_paths import TOLERANCE, EncoderPath, list_paths
from scanner.models.clip.loading import PixelNormalizer, embed_images, embed_tokens, load_open_clip
from scanner.models.clip.open_clip_encoder import OpenClipEncoder
from scanner.models.clip.preprocessing import create_cropper
from scanner.models.clip.tokenization import Tokenizer
from scanner.models.weights import ModelSpec, find_current_family, validate_family

logger = logging.getLogger(__name__)

PROBE_IMAGES = list(SAMPLE_CAPTIONS)[:4]
# From short to beyond the context length, so that every fixed shape is verified.
PROBE_CAPTIONS = [
    " ".join(list(SAMPLE_CAPTIONS.values())[1 : 1 + count]) for count in (1, 2, 4, 11)
]
CPU_BATCH_SIZE_PER_THREAD = 20
OPEN_CLIP_PATH = "float32, open_clip's plain path"


class Whitener(Protocol):
    """The methods of `checks.reference.whitening.Whitening` that verify a path."""

    def compute_norms(self, embeddings_ND: NDArray[Any]) -> NDArray[np.float64]:
        """Return the norm of each whitened embedding."""

    def is_within_tolerance(self, errors_ND: NDArray[Any]) -> bool:
        """Return whether these errors of raw embeddings are negligible once whitened."""


class _Probe(NamedTuple):
    inputs: Tensor
    expected_ND: NDArray[Any]  # open_clip's float32 embeddings


class Embedder:
    """A model's preprocessing and its encoder.

    A path that fails, or disagrees with open_clip on the probe inputs, is replaced by the next
    slower one, with a warning.

    Args:
        spec: The model's weights and precision.
        device: The device to run on.
        thread_count: The number of CPU threads to use.

    Attributes:
        spec: The model's weights and precision.
        batch_size: The preferred number of rows in one call of the encoder.
        cropper: Converts an image to the encoder's input.
        tokenizer: Converts captions to the encoder's input.
        encoder: The encoder of the current path. A fallback replaces it.
        description: The name of the current path.

    Raises:
        RefusedError: The weights cannot be loaded, `spec` needs a new fit, or `spec.precision` is
            fp8 and no path works.
    """

    encoder: Encoder
    description: str

    def __init__(self, spec: ModelSpec, device: torch.device, thread_count: int) -> None:
        self.spec, self.device, self._thread_count = spec, device, thread_count
        is_gpu = device.type == "cuda"
        self.batch_size = GPU_BATCH_SIZE if is_gpu else CPU_BATCH_SIZE_PER_THREAD * thread_count

        torch.set_num_threads(thread_count)
        validate_family(spec, find_current_family(spec))
        model, transform, tokenizer = load_open_clip(spec)
        self.cropper = create_cropper(model, transform, approximate=spec.allows_approximations)
        self.tokenizer = Tokenizer(tokenizer)
        self._paths: list[EncoderPath] = []  # the one in use, then its fallbacks
        self._probe_outputs: dict[str, NDArray[Any]] = {}  # by modality; none on the plain path
        self._embedding_size: int | None = None  # None if the outputs have no hidden features
        if not (architecture := find_architecture(model)):
            self._start_path(model, [f"there is no fast path for {spec.name}'s architecture"])
            return
        self._embedding_size = architecture.embedding_size
        self._paths = list_paths(spec, model, device, thread_count)
        self._probes = self._build_probes(model) if self._paths else {}
        self._start_path(model, [])

    def split_outputs(self, outputs_NW: Tensor) -> tuple[Tensor, Tensor]:
        """Return the embeddings and the hidden features in an encoder's output."""
        start = self._embedding_size or outputs_NW.shape[1]
        return outputs_NW[:, :start], outputs_NW[:, start:]

    @property
    def rounding_errors(self) -> NDArray[Any] | None:
        """Typical errors of image embeddings in bfloat16 or INT8, if either is in use."""
        if not (self._paths and (margin := self._paths[0].noise_margin)):
            return None
        errors_ND = self._probe_outputs["image"] - self._probes["image"].expected_ND
        return np.asarray(margin * errors_ND)

    def disable_reduced_precision(self) -> None:
        """Fall back to the next path if the current one uses bfloat16 or INT8."""
        if self.rounding_errors is not None:
            self._fall_back([])

    def verify_path(self, whitenings: Mapping[str, Whitener]) -> bool:
        """Fall back until the path's errors are within tolerance under a reference's whitenings.

        Args:
            whitenings: The reference's whitenings, by modality.

        Returns:
            True if the path is unchanged, so that its earlier outputs remain valid.

        Raises:
            RefusedError: `spec.precision` is fp8, and no FP8 path remains.
        """
        path_count, errors_ND = len(self._paths), self.rounding_errors
        whitening = whitenings.get("image")
        if errors_ND is not None and whitening and not whitening.is_within_tolerance(errors_ND):
            previous_description = self.description
            self.disable_reduced_precision()
            logger.warning(
                "The rounding errors of the path (%s) would change this reference's scores, "
                "so a worker uses %s.",
                previous_description,
                self.description,
            )
        while self._paths:
            errors = [
                _compute_norm_errors(whitening, outputs_ND, self._probes[modality].expected_ND)
                for modality, outputs_ND in self._probe_outputs.items()
                if (whitening := whitenings.get(modality))
                and not (modality == "image" and self._paths[0].tolerance > TOLERANCE)
            ]
            if not (failure := self._describe_mismatch("whitened norms", errors, TOLERANCE)):
                break
            self._fall_back([failure])
        return len(self._paths) == path_count

    def _fall_back(self, failures: list[str]) -> None:
        del self._paths[0], self.encoder
        self._start_path(load_open_clip(self.spec)[0], failures)

    def _start_path(self, model: Any, failures: list[str]) -> None:
        """Use the first path that works. `failures` say why faster ones were rejected."""
        while self._paths and (failure := self._try_path(self._paths[0], model)):
            failures.append(failure)
            del self._paths[0]
        if not self._paths:
            if self.spec.precision == "fp8":  # float32's scores would not match its reference
                raise RefusedError(
                    f"--precision fp8 cannot run here: {'; '.join(failures)}. "
                    "It needs a ViT, and on a GPU, compute capability 8.9 or later."
                )
            self.encoder = OpenClipEncoder(model, self.device, self._thread_count)
            self.description, self._probe_outputs = OPEN_CLIP_PATH, {}
        if failures:
            logger.warning(
                "A worker is on a slower path (%s): %s.", self.description, "; ".join(failures)
            )

    def _try_path(self, path: EncoderPath, model: Any) -> str | None:
        """Start `path`, or return why it cannot be used."""
        self.description = path.description
        try:
            encoder = path.build_encoder(model)
            methods = {"image": encoder.encode_images, "caption": encoder.encode_captions}
            self._probe_outputs = {
                modality: self.split_outputs(methods[modality](probe.inputs)())[0].cpu().numpy()
                for modality, probe in self._probes.items()
            }
        except torch.OutOfMemoryError:
            raise  # a slower path needs at least as much memory
        except get_compile_errors() as error:  # a node without a C compiler, for example
            return f"the path ({path.description}) failed with {describe_error(error)[:300]}"
        # No whitening exists until a reference is fitted, so begin with the raw embeddings.
        errors = [
            np.linalg.norm(self._probe_outputs[modality] - expected_ND, axis=1)
            / np.linalg.norm(expected_ND, axis=1)
            for modality, (_, expected_ND) in self._probes.items()
        ]
        if not (failure := self._describe_mismatch("embeddings", errors, path.tolerance)):
            self.encoder = encoder
        return failure

    @torch.inference_mode()
    def _build_probes(self, model: Any) -> dict[str, _Probe]:
        files = map(read_sample_image, PROBE_IMAGES)
        images = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
        pixels = torch.from_numpy(np.stack([*map(self.cropper, images)]))
        tokens = self.tokenizer(PROBE_CAPTIONS)
        image_embeddings = embed_images(model, PixelNormalizer(model)(pixels).permute(0, 3, 1, 2))
        return {
            "image": _Probe(pixels, image_embeddings.numpy()),
            "caption": _Probe(tokens, embed_tokens(model, tokens).numpy()),
        }

    def _describe_mismatch(
        self, quantity: str, errors: list[NDArray[Any]], tolerance: float
    ) -> str | None:
        if (max_error := np.concatenate([[0.0], *errors]).max()) <= tolerance:  # false for NaN
            return None
        return (
            f"on the path ({self.description}), {quantity} differ from open_clip's float32 "
            f"by {max_error:.1%}"
        )


def _compute_norm_errors(
    whitening: Whitener, actual_ND: NDArray[Any], expected_ND: NDArray[Any]
) -> NDArray[np.float64]:
    return np.abs(whitening.compute_norms(actual_ND) / whitening.compute_norms(expected_ND) - 1)
