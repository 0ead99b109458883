"""The interface of the three denoisers ("Exploiting Diffusion Prior for OOD detection").

An input is encoded as z₀ and noised. The denoiser, conditioned on the image's CLIP embedding,
reconstructs it as ẑ₀:

    zₜ = √ᾱₜ·z₀ + √(1 − ᾱₜ)·ε        error = the mean of (ẑ₀ − z₀)², over a few fixed t

References store the state dict of `Denoiser.trainable_modules`, so the names of the modules,
parameters and buffers in it must not change.

Shapes in names: N rows, D embedding size, T noise levels. A latent may have any shape.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from diffusers.schedulers.scheduling_ddim import DDIMScheduler
from torch import Tensor, nn
from torch.nn.functional import mse_loss, normalize

NOISE_OFFSET_COUNT = (1 << 20) - 3  # a prime, so that an offset depends on every bit of a digest


class DenoiserBatch(NamedTuple):
    """Rows for a denoiser.

    Attributes:
        inputs: The argument of `Denoiser.encode`.
        embeddings_ND: The raw CLIP image embeddings.
        digests_N: The image digests, which determine the noise of a reconstruction.
    """

    inputs: Tensor
    embeddings_ND: Tensor
    digests_N: Tensor

    def select_rows(self, indices: Tensor) -> "DenoiserBatch":
        """Return the rows at `indices`."""
        return DenoiserBatch(*(tensor[indices] for tensor in self))


@contextmanager
def use_fixed_seed() -> Iterator[None]:
    """Seed the CPU generator for reproducible initial weights, and restore its state on exit."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def create_cosine_scheduler(*, clip_sample: bool = False) -> DDIMScheduler:
    """Return a v-prediction scheduler, with which an output of zero is already a fair estimate."""
    return DDIMScheduler(
        beta_schedule="squaredcos_cap_v2", prediction_type="v_prediction", clip_sample=clip_sample
    )


class ConditionProjection(nn.Module):
    """Projects L2-normalized embeddings onto their leading principal components."""

    mean: Tensor
    matrix: Tensor

    def __init__(self, embedding_size: int, component_count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(embedding_size))
        self.register_buffer("matrix", torch.zeros(embedding_size, component_count))

    def fit(self, embeddings_ND: Tensor) -> None:
        """Compute the components, each scaled to unit variance on `embeddings_ND`."""
        normalized_ND, component_count = normalize(embeddings_ND.double()), self.matrix.shape[1]
        eigenvalues, eigenvectors = (
            x[..., -component_count:] for x in torch.linalg.eigh(normalized_ND.T.cov())
        )
        self.mean.copy_(normalized_ND.mean(0))
        self.matrix.copy_(eigenvectors / (eigenvalues + 1e-3 * eigenvalues.mean() + 1e-8).sqrt())

    def forward(self, embeddings_ND: Tensor) -> Tensor:
        return (normalize(embeddings_ND) - self.mean) @ self.matrix


class Denoiser(nn.Module, ABC):
    """A diffusion model that is conditioned on a CLIP embedding.

    Attributes:
        trainable_modules: `condition` and `modules`: all that training changes and a reference
            stores.
        noise_levels: The timesteps at which a row is scored, as ascending fractions of the
            schedule.
        learning_rate: The base rate, which `Trainer` scales by its schedule.
        training_batch_size: The maximum number of rows in one training step.
    """

    noise_levels: tuple[float, ...]
    learning_rate: float
    training_batch_size: int

    def __init__(
        self, scheduler: DDIMScheduler, condition: ConditionProjection, **modules: nn.Module
    ) -> None:
        super().__init__()
        self._scheduler = scheduler
        self._timestep_count: int = self._scheduler.config.num_train_timesteps
        self._scheduler.set_timesteps(self._timestep_count)
        self.condition = condition
        self.trainable_modules = nn.ModuleDict({"condition": condition, **modules})

    def list_parameter_groups(self) -> list[tuple[list[nn.Parameter], float]]:
        """Return the parameters of `trainable_modules`, in groups with their base learning rate."""
        return [([*self.trainable_modules.parameters()], self.learning_rate)]

    @abstractmethod
    def encode(self, inputs: Tensor) -> Tensor:
        """Return z₀."""

    @abstractmethod
    def predict(self, noisy: Tensor, timesteps_N: Tensor, condition: Tensor) -> Tensor:
        """Return ε, v or z₀, according to the scheduler's `prediction_type`."""

    def compute_loss(
        self, batch: DenoiserBatch, generator: torch.Generator, rows: slice = slice(None)
    ) -> Tensor:
        """Return the mean training loss of a micro-batch.

        Args:
            batch: The full batch. Noise and timesteps are sampled for all of it, so those of a
                row do not depend on `rows`.
            generator: A CPU generator.
            rows: The micro-batch.
        """
        with torch.no_grad():
            clean = self.encode(batch.inputs[rows]).float()
        row_count, device = len(batch.inputs), clean.device
        noise = torch.randn((row_count, *clean.shape[1:]), generator=generator)[rows].to(device)
        timesteps_N = torch.randint(self._timestep_count, (row_count,), generator=generator)
        timesteps_N = timesteps_N[rows].to(device)
        noisy = self._scheduler.add_noise(clean, noise, timesteps_N)
        prediction_type = self._scheduler.config.prediction_type
        target = clean if prediction_type == "sample" else noise
        if prediction_type == "v_prediction":
            target = self._scheduler.get_velocity(clean, noise, timesteps_N)
        output = self.predict(noisy, timesteps_N, self.condition(batch.embeddings_ND[rows]))
        return mse_loss(output.float(), target)

    def reconstruct(self, batch: DenoiserBatch) -> tuple[Tensor, Tensor]:
        """Noise and denoise each row at each of `noise_levels`, deterministically.

        Returns:
            ẑ₀ at the highest noise level, and the float64 mean of (ẑ₀ − z₀)² over the levels.
            Both have the shape of z₀.
        """
        clean, condition = self.encode(batch.inputs), self.condition(batch.embeddings_ND)
        level_count = len(self.noise_levels)
        noises = _get_row_noise(batch.digests_N, level_count * clean[0].numel())
        noises_NT = noises.to(clean.dtype).view(len(clean), level_count, *clean.shape[1:])
        predictions = []
        for level, noise in zip(self.noise_levels, noises_NT.unbind(1), strict=True):
            timestep = round(level * self._timestep_count)
            timesteps_N = torch.full((len(clean),), timestep, device=clean.device)
            noisy = self._scheduler.add_noise(clean, noise, timesteps_N)
            output = self.predict(noisy, timesteps_N, condition).to(clean.dtype)
            predictions.append(self._scheduler.step(output, timestep, noisy).pred_original_sample)
        return predictions[-1], (torch.stack(predictions) - clean).double().square().mean(0)

    def export_weights(self) -> dict[str, Tensor]:
        """Return the state dict of `trainable_modules` on the CPU, with matrices as float16."""
        modules = self.trainable_modules
        matrix_keys = {key for key, weight in modules.named_parameters() if weight.ndim > 1}
        return {
            key: (tensor.half() if key in matrix_keys else tensor).cpu().contiguous()
            for key, tensor in modules.state_dict().items()
        }


class ImageDenoiser(Denoiser):
    """A denoiser whose inputs are images, channels first, with values from −1 to 1."""

    @abstractmethod
    def get_inference_batch_size(self, device: torch.device) -> int:
        """Return the number of rows that `device` reconstructs in one batch."""

    @abstractmethod
    def decode(self, latents: Tensor) -> Tensor:
        """Invert `encode`."""


def _get_row_noise(digests_N: Tensor, size: int) -> Tensor:
    """Return the window of one fixed buffer at each digest's offset, so no row needs a seed."""
    windows = _build_noise_buffer(size, digests_N.device).unfold(0, size, 1)
    return windows[digests_N % NOISE_OFFSET_COUNT]


@cache
def _build_noise_buffer(size: int, device: torch.device) -> Tensor:
    # NumPy guarantees that the output of `RandomState` is the same in every version.
    values = np.random.RandomState(0).standard_normal(NOISE_OFFSET_COUNT + size)
    return torch.tensor(values, dtype=torch.float32, device=device)
