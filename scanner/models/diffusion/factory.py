"""Builds the denoiser and the reconstructor of the `pixels` or `stable-diffusion` latent."""

from scanner.models.clip.embedder import Embedder
from scanner.models.diffusion.base import use_fixed_seed
from scanner.models.diffusion.config import ImageDenoiserConfig
from scanner.models.diffusion.pixel_reconstructor import PixelReconstructor
from scanner.models.diffusion.reconstructor import Reconstructor


@use_fixed_seed()
def build_reconstructor(
    config: ImageDenoiserConfig,
    embedder: Embedder,
    embedding_size: int,
    thread_count: int,
    *,
    for_training: bool,
) -> Reconstructor:
    """Return a reconstructor whose denoiser has reproducible weights, in evaluation mode.

    Args:
        config: The denoiser to build.
        embedder: The reference's model, whose device the denoiser shares.
        embedding_size: The size of the model's embeddings.
        thread_count: On a CPU, the number of batches that run concurrently.
        for_training: False if the caller loads a reference's weights, so needs no prior's.

    Raises:
        RefusedError: The pretrained weights cannot be located or loaded.
    """
    # Each import takes a second, so only the required one runs.
    if config.pipeline:
        from scanner.models.diffusion.stable_diffusion import StableDiffusionDenoiser

        denoiser = StableDiffusionDenoiser(embedding_size, config.pipeline.locate_weights())
        return Reconstructor(denoiser.eval(), embedder.device, thread_count)
    from scanner.models.diffusion.pixel_denoiser import PixelDenoiser

    pixel_denoiser = PixelDenoiser(embedding_size, config.prior, load_prior=for_training)
    return PixelReconstructor(pixel_denoiser.eval(), embedder, thread_count)
