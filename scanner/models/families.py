"""The families of models whose features are computed differently. Imports no torch."""

from collections.abc import Mapping
from typing import Any, Literal

ModelFamily = Literal["clip", "siglip", "coca"]
# The factor from a cosine to a logit, at which a softmax loss is clamped in training.
CLIP_LOGIT_SCALE = 100.0
# How the features of a family differ from those that it had as a model of the family "clip".
FAMILY_DIFFERENCES: dict[ModelFamily, str] = {
    "siglip": "a SigLIP model now uses its own temperature and hidden features",
    "coca": "its embeddings were normalized before the whitening, and are now raw",
}


def detect_family(config: Mapping[str, Any]) -> ModelFamily:
    """Return the family of the model that open_clip builds from `config`, its `model_cfg`.

    "coca" also covers MaMMUT, and "siglip" any model that was trained with the sigmoid loss.
    """
    text_config = get_text_config(config)
    # OpenMaMMUT's configs describe the decoder in `text_cfg`.
    has_decoder = text_config.get("does_full_decoding") or "cross_attn_ratio" in text_config
    if has_decoder or "multimodal_cfg" in config:
        return "coca"
    return "clip" if config.get("init_logit_bias") is None else "siglip"


def get_text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the section of `config` that describes the text tower and the tokenizer."""
    section = config.get("text_cfg") or config.get("multimodal_cfg")
    return section if isinstance(section, Mapping) else {}  # open_clip reports an invalid one


def uses_subword_tokenizer(config: Mapping[str, Any]) -> bool:
    """Return whether `SubwordTokenizer` computes the tokens of a SigLIP model with `config`."""
    text_config = get_text_config(config)
    return (
        detect_family(config) == "siglip"
        and bool(text_config.get("hf_tokenizer_name"))
        and not (text_config.get("hf_model_name") or text_config.get("tokenizer_mode"))
        and text_config.get("tokenizer_kwargs", {}).keys() <= {"clean"}
    )
