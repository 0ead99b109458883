"""The `clip` latent: diffusion over the hidden features of CLIP's image tower.

The condition is a low-dimensional projection of the final embedding. It describes the image's
content, and has far too few dimensions to reveal the features.
"""

import torch
from diffusers.models.embeddings import get_timestep_embedding
from torch import Tensor, nn

from scanner.models.diffusion.base import ConditionProjection, Denoiser, create_cosine_scheduler

MAX_HIDDEN_SIZE = 64
TIME_EMBEDDING_SIZE = 32
CONDITION_DIVISOR = 32  # the embedding size divided by the condition size


class FeatureNetwork(nn.Module):
    """A bottleneck with tied input and output weights, around a residual MLP.

    The attribute names are stored keys. `spread` is the standard deviation of each feature.
    """

    mean: Tensor
    spread: Tensor

    def __init__(self, width: int, condition_size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))
        hidden_size = min(MAX_HIDDEN_SIZE, width // 4)
        self.basis = nn.Parameter(torch.randn(width, hidden_size) / width**0.5)
        self.modulate = nn.Linear(TIME_EMBEDDING_SIZE + condition_size, 2 * hidden_size)
        self.mix = nn.Sequential(
            nn.Linear(hidden_size, hidden_size), nn.SiLU(), nn.Linear(hidden_size, hidden_size)
        )

    def forward(self, noisy_NW: Tensor, timesteps_N: Tensor, condition: Tensor) -> Tensor:
        time_embedding = get_timestep_embedding(timesteps_N, TIME_EMBEDDING_SIZE).to(noisy_NW.dtype)
        gain, shift = self.modulate(torch.cat([time_embedding, condition], dim=1)).chunk(2, dim=1)
        hidden = noisy_NW @ self.basis * (gain - 1) + shift
        return torch.as_tensor((hidden + self.mix(hidden)) @ self.basis.T)


class FeatureDenoiser(Denoiser):
    """Denoises standardized feature vectors.

    Args:
        width: The size of an input vector.
        embedding_size: The size of a CLIP embedding.
    """

    noise_levels = (0.5, 0.7)
    learning_rate = 5e-3
    training_batch_size = 128

    def __init__(self, width: int, embedding_size: int) -> None:
        condition_size = max(embedding_size // CONDITION_DIVISOR, 2)
        network = FeatureNetwork(width, condition_size)
        condition = ConditionProjection(embedding_size, condition_size)
        super().__init__(create_cosine_scheduler(), condition, network=network)
        self.network = network

    def fit_normalization(self, mean: Tensor, std: Tensor, embeddings_ND: Tensor) -> None:
        """Set each feature's `mean` and `std`, and fit the condition on `embeddings_ND`."""
        self.network.mean.copy_(mean)
        self.network.spread.copy_(std)
        self.condition.fit(embeddings_ND)

    def encode(self, inputs: Tensor) -> Tensor:
        return (inputs - self.network.mean) / self.network.spread

    def predict(self, noisy: Tensor, timesteps_N: Tensor, condition: Tensor) -> Tensor:
        return self.network.forward(noisy, timesteps_N, condition)
