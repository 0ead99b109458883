"""Models with random weights, small enough that inference is a negligible part of a scan."""

import json
import math
from pathlib import Path
from typing import Any

import open_clip
import tokenizers
import torch
from safetensors.torch import save_file

TINY_CONFIG = {
    "embed_dim": 16,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 32, "head_width": 16, "layers": 3},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 32, "heads": 2, "layers": 3},
}
TINY_SIGLIP_LOGIT_SCALE = 20.0
TINY_SIGLIP_CONFIG: dict[str, Any] = {
    "embed_dim": 32,
    "init_logit_bias": -10,
    "custom_text": True,
    "vision_cfg": {
        "image_size": 32,
        "timm_model_name": "vit_base_patch16_siglip_224",
        "timm_pool": "map",
        "timm_proj": "none",
        "timm_model_kwargs": {
            "img_size": 32,
            "patch_size": 8,
            "embed_dim": 32,
            "depth": 3,
            "num_heads": 2,
        },
    },
    "text_cfg": {
        "context_length": 40,
        "vocab_size": 260,
        "hf_tokenizer_name": "shardscan/tiny-siglip",
        "tokenizer_kwargs": {"clean": "canonicalize"},
        "width": 32,
        "heads": 2,
        "layers": 3,
        "no_causal_mask": True,
        "proj_bias": True,
        "pool_type": "last",
        "norm_kwargs": {"eps": 1e-6},
        "act_kwargs": {"approximate": "tanh"},
    },
}
_COCA_TEXT_CONFIG = {"context_length": 76, "width": 32, "heads": 2, "layers": 1}
TINY_COCA_CONFIG: dict[str, Any] = {
    "embed_dim": 32,
    "custom_text": True,
    "vision_cfg": {
        "image_size": 32,
        "patch_size": 8,
        "width": 32,
        "head_width": 16,
        "layers": 1,
        "attentional_pool": True,
        "attn_pooler_heads": 2,
        "output_tokens": True,
    },
    "text_cfg": _COCA_TEXT_CONFIG | {"embed_cls": True, "output_tokens": True},
    "multimodal_cfg": _COCA_TEXT_CONFIG,
}


def save_tiny_model(directory: Path, seed: int = 0, **config_overrides: object) -> Path:
    """Write a CLIP model that --model accepts, and return `directory`.

    The golden files depend on the default weights, so those must not change.

    Args:
        directory: Created if necessary.
        seed: Determines the weights.
        **config_overrides: Replace top-level keys of TINY_CONFIG.
    """
    config = TINY_CONFIG | config_overrides
    torch.manual_seed(seed)
    return _save_model(directory, open_clip.CLIP(**config), {"model_cfg": config})


def save_tiny_siglip(directory: Path, seed: int = 0, **config_overrides: object) -> Path:
    """Write a model with SigLIP 2's architecture and a tokenizer of bytes, as `save_tiny_model`."""
    config = TINY_SIGLIP_CONFIG | config_overrides
    torch.manual_seed(seed)
    model = open_clip.CustomTextCLIP(
        **_get_model_arguments(config), init_logit_scale=math.log(TINY_SIGLIP_LOGIT_SCALE)
    )
    preprocessing = {"mean": [0.5] * 3, "std": [0.5] * 3, "resize_mode": "squash"}
    _save_model(directory, model, {"model_cfg": config, "preprocess_cfg": preprocessing})

    special_tokens = ["<pad>", "<eos>", "<bos>", "<unk>"]
    tokens = [*special_tokens, *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.add_special_tokens(special_tokens)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="$A <eos>", special_tokens=[("<eos>", vocabulary["<eos>"])]
    )
    tokenizer.save(str(directory / "tokenizer.json"))
    tokenizer_config = {"pad_token": "<pad>", "eos_token": "<eos>"}
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return directory


def save_tiny_coca(directory: Path) -> Path:
    """Write a CoCa model that --model accepts, and return `directory`."""
    torch.manual_seed(0)
    model = open_clip.CoCa(**_get_model_arguments(TINY_COCA_CONFIG))
    return _save_model(directory, model, {"model_cfg": TINY_COCA_CONFIG})


def _get_model_arguments(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key != "custom_text"}


def _save_model(directory: Path, model: Any, config: dict[str, Any]) -> Path:
    # Biases start at 0 and gains at 1, which would hide code that omits them.
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    directory.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), directory / "open_clip_model.safetensors")
    (directory / "open_clip_config.json").write_text(json.dumps(config))
    return directory


def save_tiny_pipeline(directory: Path, seed: int = 0, **config_overrides: object) -> Path:
    """Write the components of a Stable Diffusion 1.5 pipeline for 16-pixel images.

    Args:
        directory: Receives the components in the layout of diffusers, and is returned.
        seed: Determines the weights.
        **config_overrides: Replace arguments of the U-Net.
    """
    for name, component in _build_diffusion_components(seed, **config_overrides).items():
        component.save_pretrained(directory / name)
    return directory


def _build_diffusion_components(seed: int, **config_overrides: object) -> dict[str, Any]:
    from diffusers import AutoencoderKL, PNDMScheduler, UNet2DConditionModel

    torch.manual_seed(seed)
    block_config = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
    unet_config = {
        "sample_size": 8,
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        "cross_attention_dim": 24,
        "attention_head_dim": 2,
    }
    return {
        "unet": UNet2DConditionModel(**block_config | unet_config | config_overrides),
        "vae": AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 2,
            up_block_types=("UpDecoderBlock2D",) * 2,
            **block_config,
        ),
        "scheduler": PNDMScheduler(
            beta_start=0.00085,
            beta_end=0.012,
            beta_schedule="scaled_linear",
            skip_prk_steps=True,
            steps_offset=1,
        ),
    }


def save_tiny_unclip(directory: Path, dimensions: int, seed: int = 0) -> Path:
    """Write a complete Stable unCLIP pipeline for 16-pixel images.

    Args:
        directory: Receives the pipeline in the layout of diffusers, and is returned.
        dimensions: The length of the CLIP embeddings that the pipeline decodes.
        seed: Determines the weights.
    """
    import diffusers
    import transformers

    # The U-Net is conditioned on the embedding concatenated with its noise level.
    conditioning_config = {
        "class_embed_type": "projection",
        "projection_class_embeddings_input_dim": 2 * dimensions,
    }
    tower_config: dict[str, Any] = {
        "hidden_size": 24,
        "intermediate_size": 24,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    vocabulary = {"<|startoftext|>": 0, "<|endoftext|>": 1}
    components = _build_diffusion_components(seed, **conditioning_config)
    diffusers.StableUnCLIPImg2ImgPipeline(
        feature_extractor=transformers.CLIPImageProcessor(size=16, crop_size=16),
        image_encoder=transformers.CLIPVisionModelWithProjection(
            transformers.CLIPVisionConfig(
                image_size=16, patch_size=8, projection_dim=dimensions, **tower_config
            )
        ),
        image_normalizer=diffusers.StableUnCLIPImageNormalizer(embedding_dim=dimensions),
        image_noising_scheduler=diffusers.DDPMScheduler(beta_schedule="squaredcos_cap_v2"),
        tokenizer=transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=4),
        text_encoder=transformers.CLIPTextModel(
            transformers.CLIPTextConfig(
                vocab_size=2, bos_token_id=0, eos_token_id=1, **tower_config
            )
        ),
        **components,
    ).save_pretrained(directory)
    return directory
