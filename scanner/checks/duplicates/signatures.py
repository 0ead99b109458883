"""Computes each image's signature.

Its vector has the leading principal components of the embedding and the mean hidden feature,
whitened, which a crop or a border barely changes. A few low frequencies of the thumbnail follow,
which keep rows apart where the reference fits them poorly, and suffice where there is none.
"""

from functools import cache

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from scanner.checks.duplicates.format import (
    DESCRIPTOR_DTYPE,
    LUMA_SIDE,
    NEUTRAL_CHROMA,
    SIGNATURES_SCHEMA,
    VECTOR_WIDTH,
    WHOLE_THUMBNAIL_BYTES,
    Descriptors,
    unpack_binary_column,
)
from scanner.checks.image_reasons import match_content_types
from scanner.checks.inputs import FeatureBatch, ModalityFeatures
from scanner.checks.mahalanobis import compute_standardized_moments
from scanner.checks.tensors import TensorDict
from scanner.models.clip.hidden_features import MEAN_FEATURE_INDEX
from scanner.schema import to_binary_column

SHRINKAGE = 0.1
FREQUENCY_COUNT = 16
COMPONENT_COUNT = VECTOR_WIDTH - FREQUENCY_COUNT
FREQUENCY_WEIGHT = 0.15  # their share of a cosine
MAX_TINY_SIDE = 2 * LUMA_SIDE
TEXT_CONTENT_TYPES = ("screenshot", "chart", "document", "meme")
# Without a content type, a light image without color counts as a document.
MIN_PAPER_LEVEL, MAX_PAPER_CHROMA = 190, 3


def fit_projection(images: ModalityFeatures) -> TensorDict:
    """Fit the whitening projection from image features to their principal components.

    Args:
        images: The reference sample.

    Returns:
        The tensors `mean`, `spread` (the standard deviation) and `matrix`, whose columns are in
        ascending order of variance.
    """
    mean, std, covariance = compute_standardized_moments(_concatenate_features(images))
    eigenvalues, eigenvectors = (
        tensor[..., -COMPONENT_COUNT:] for tensor in torch.linalg.eigh(covariance)
    )
    matrix = eigenvectors / ((1 - SHRINKAGE) * eigenvalues.clamp(min=0) + SHRINKAGE).sqrt()
    return {"mean": mean, "spread": std, "matrix": matrix.half()}


def compute_signatures(projection: TensorDict, batch: FeatureBatch) -> pa.Table:
    """Compute the signatures of a batch.

    Args:
        projection: The result of `fit_projection`, or empty if the reference has too few images.
        batch: The rows.

    Returns:
        One `SIGNATURES_SCHEMA` row per row of `batch`, NULL where there is no usable image.
    """
    images = batch.modalities["image"]
    present_N = images.present_N.cpu().numpy()
    table = batch.table.select(["whole_thumbnail", "width", "height"]).filter(present_N)
    descriptors_M = build_descriptors(
        unpack_binary_column(table["whole_thumbnail"], np.dtype((np.uint8, WHOLE_THUMBNAIL_BYTES))),
        np.minimum(table["width"].to_numpy(), table["height"].to_numpy()),
    )
    descriptors_M["has_text"] |= match_content_types(batch, TEXT_CONTENT_TYPES)[present_N]
    luma_MSS = torch.tensor(descriptors_M["luma"][:, 0], device=batch.device)
    vectors_MW = compute_vectors(projection, images, luma_MSS).numpy()
    columns = (to_binary_column(rows, present_N) for rows in (vectors_MW, descriptors_M[:, None]))
    return pa.table([*columns], schema=SIGNATURES_SCHEMA)


def build_descriptors(thumbnails_MW: np.ndarray, shorter_sides_M: np.ndarray) -> Descriptors:
    """Return the descriptors of images, from their `whole_thumbnail` and their size."""
    descriptors_M = np.zeros(len(thumbnails_MW), DESCRIPTOR_DTYPE)
    descriptors_M[:, None].view(np.uint8)[:, :WHOLE_THUMBNAIL_BYTES] = thumbnails_MW
    luma_MW, chroma_MW = np.split(thumbnails_MW, [LUMA_SIDE**2], 1)
    is_light_M = np.count_nonzero(luma_MW >= MIN_PAPER_LEVEL, 1) > 0.9 * LUMA_SIDE**2
    is_gray_M = np.abs(chroma_MW.astype(np.int16) - NEUTRAL_CHROMA).mean(1) <= MAX_PAPER_CHROMA
    descriptors_M["is_tiny"] = shorter_sides_M <= MAX_TINY_SIDE
    descriptors_M["has_text"] = is_light_M & is_gray_M
    return descriptors_M


def compute_vectors(projection: TensorDict, images: ModalityFeatures, luma_MSS: Tensor) -> Tensor:
    """Return the int8 vectors of the M rows that have an image, on the CPU."""
    basis_WK, is_odd_K = _get_frequency_basis(luma_MSS.device)
    frequencies_MK = luma_MSS.flatten(1).double() @ basis_WK
    # Mirroring negates the odd frequencies. Centering leaves their magnitudes uncorrelated.
    magnitudes_MK = frequencies_MK[:, is_odd_K].abs()
    frequencies_MK[:, is_odd_K] = magnitudes_MK - magnitudes_MK.mean(1, keepdim=True)
    components_MK = frequencies_MK[:, :0]
    if projection and len(luma_MSS):
        features_MW = _concatenate_features(images)[images.present_N]
        # A stored matrix may have more columns, and zeros after its last component.
        matrix = projection["matrix"][:, projection["matrix"].any(0)][:, -COMPONENT_COUNT:]
        components_MK = (features_MW - projection["mean"]) / projection["spread"] @ matrix
    components_MK = pad(components_MK, (0, COMPONENT_COUNT - components_MK.shape[1]))
    vectors_MW = torch.cat(
        [
            normalize(components_MK) * (1 - FREQUENCY_WEIGHT) ** 0.5,
            normalize(frequencies_MK, eps=1) * FREQUENCY_WEIGHT**0.5,
        ],
        1,
    )
    # Only the direction matters. A zero vector, as from a uniform image, becomes all 127.
    scaled_MW = (vectors_MW / vectors_MW.abs().amax(1, keepdim=True)).nan_to_num(1)
    return (127 * scaled_MW).round().to(torch.int8).cpu()


def _concatenate_features(images: ModalityFeatures) -> Tensor:
    mean_features = images.layers[MEAN_FEATURE_INDEX : MEAN_FEATURE_INDEX + 1]  # may be empty
    return torch.cat([*mean_features, images.embeddings_NW], dim=1)


@cache
def _get_frequency_basis(device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the lowest DCT basis functions, and which are odd along a row.

    Each is scaled by its frequency, since a photo's amplitudes fall in proportion to it.
    """
    frequencies_K2 = torch.cartesian_prod(*[torch.arange(LUMA_SIDE, device=device).double()] * 2)
    order = frequencies_K2.square().sum(1).argsort(stable=True)
    frequencies_K2 = frequencies_K2[order[1 : FREQUENCY_COUNT + 1]]
    angles_S = (torch.arange(LUMA_SIDE, device=device).double() + 0.5) * torch.pi / LUMA_SIDE
    rows_KS, columns_KS = (frequencies_K2[..., None] * angles_S).cos().unbind(1)
    basis_KW = (rows_KS[:, :, None] * columns_KS[:, None]).flatten(1)
    basis_KW = normalize(basis_KW) * frequencies_K2.norm(dim=1, keepdim=True)
    return basis_KW.T, frequencies_K2[:, 1] % 2 == 1
