"""`shardscan download`: caches every file that a scan needs to load a model."""

from pathlib import Path

from scanner.models.families import get_text_config, uses_subword_tokenizer
from scanner.models.weights import (
    locate_tokenizer,
    locate_weights,
    read_model_config,
    resolve_model,
)


def download(model: str) -> Path:
    """Download a model and its tokenizer into the Hugging Face cache, for scans without network.

    Args:
        model: A value of `--model`, such as `ViT-L-14` or `hf-hub:OWNER/REPOSITORY`.

    Returns:
        The path of the weights.

    Raises:
        RefusedError: `model` is unknown, or the download failed.
    """
    spec = resolve_model(model)
    path, config = locate_weights(spec), read_model_config(spec)
    locate_tokenizer(spec)
    if get_text_config(config).get("hf_tokenizer_name") and not uses_subword_tokenizer(config):
        from scanner.models.clip.loading import load_open_clip

        load_open_clip(spec)  # `transformers` downloads the files of other repositories
    return path
