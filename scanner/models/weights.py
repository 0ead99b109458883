"""Identifies a CLIP model's exact weights, and locates or downloads them.

Importing this module does not import torch.
"""

import json
import math
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, Field

from scanner.errors import RefusedError, describe_error
from scanner.models.families import (
    CLIP_LOGIT_SCALE,
    FAMILY_DIFFERENCES,
    ModelFamily,
    detect_family,
    get_text_config,
    uses_subword_tokenizer,
)
from scanner.models.hub import compute_files_digest, download_file, is_hub_name

CONFIG_FILE = "open_clip_config.json"
WEIGHTS_FILES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
WEIGHTS_EXTENSIONS = (".safetensors", ".bin", ".pth")
TOKENIZER_FILE, TOKENIZER_CONFIG_FILE = "tokenizer.json", "tokenizer_config.json"
HUB_PREFIX = "hf-hub:"
LOGIT_SCALE_DECIMALS = 4
DEFAULT_CPU_MODEL = "ViT-B-32"
DEFAULT_GPU_MODEL = "ViT-L-14"
DOWNLOAD_HINT = "Run `shardscan download` on a machine that can reach the hub, and copy its cache."
# The languages in which a model finds wrong captions although its reference is in another one.
# benchmarks/pair_languages.py measures them.
READABLE_LANGUAGES = {
    "ViT-B-16-SigLIP2": ("cs", "de", "en", "es", "fr", "it", "ja", "ko", "pl", "ru", "tr", "zh"),
}
Precision = Literal["auto", "float32", "int8", "fp8"]


class ModelSpec(BaseModel, frozen=True, extra="forbid"):
    """A CLIP model's exact weights and precision. Runs and references store its fields.

    Attributes:
        name: The value of `--model`, or the name of the model directory.
        source: A hub repository, or the absolute path of a model directory.
        revision: The repository's commit hash, or a digest of the directory's files.
        architecture: open_clip's name for the architecture. None if `source` has the config.
        tag: open_clip's pretrained tag. None likewise.
        file: The weights file in the repository. None for a directory.
        precision: The value of `--precision`.
        family: Determines how the features are computed. A stored spec without it is "clip".
        logit_scale: The factor from a cosine to a logit: the inverse of the temperature.
    """

    name: str
    source: str
    revision: str
    architecture: str | None = None
    tag: str | None = None
    file: str | None = None
    precision: Precision = "auto"
    family: ModelFamily = Field(default="clip", exclude_if=lambda family: family == "clip")
    logit_scale: float = Field(
        default=CLIP_LOGIT_SCALE, exclude_if=lambda scale: scale == CLIP_LOGIT_SCALE
    )

    @property
    def identity(self) -> str:
        """A string that two specs share if and only if they can share a reference."""
        # Stored file names contain digests of this string, so its literals must not change.
        weights = f"{self.source}@{self.revision}" if self.file else f"folder@{self.revision}"
        if self.family != "clip":
            weights += f"+{self.family}"
        return f"{weights}+fp8" if self.precision == "fp8" else weights

    @property
    def pinned_name(self) -> str | None:
        """The key of `PINNED_MODELS` that has the same weights and features, if any."""
        for name, spec in PINNED_MODELS.items():
            if (self.source, self.family) == (spec.source, spec.family):
                return name
        return None

    @property
    def allows_approximations(self) -> bool:
        """Whether torch's resize, bfloat16 and INT8 are allowed: only OpenAI's ViTs are tested."""
        return bool(self.pinned_name) and self.tag == "openai" and self.precision != "float32"

    @property
    def readable_languages(self) -> tuple[str, ...]:
        """The ISO 639-1 codes of a multilingual model's measured languages. Otherwise empty."""
        return READABLE_LANGUAGES.get(self.pinned_name or "", ())

    def with_precision(self, precision: Precision) -> Self:
        """Return a spec of the same weights with another `precision`."""
        return self.model_copy(update={"precision": precision})

    def __str__(self) -> str:
        precision = "" if self.precision == "auto" else f", {self.precision}"
        return f"{self.name} (weights {self.revision[:8]}{precision})"


def _create_openai_spec(name: str, repository_prefix: str, revision: str) -> ModelSpec:
    return ModelSpec(
        name=name,
        source=f"timm/{repository_prefix}_clip_224.openai",
        revision=revision,
        architecture=name,
        tag="openai",
        file=WEIGHTS_FILES[0],
    )


PINNED_MODELS = {
    name: _create_openai_spec(name, repository_prefix, revision)
    for name, repository_prefix, revision in (
        ("ViT-B-32", "vit_base_patch32", "a6f597a30f7b82c51704746581f9a4e41421e878"),
        ("ViT-B-16", "vit_base_patch16", "977e3dd0ec55ab8da155f2fbeb6b5f54948b6e3d"),
        ("ViT-L-14", "vit_large_patch14", "18d0535469bb561bf468d76c1d73aa35156c922b"),
    )
} | {
    "ViT-B-16-SigLIP2": ModelSpec(
        name="ViT-B-16-SigLIP2",
        source="timm/ViT-B-16-SigLIP2",
        revision="eee10eff6dd8cabae2d7f379d4e8cfcd352030aa",
        architecture="ViT-B-16-SigLIP2",
        tag="webli",
        file=WEIGHTS_FILES[0],
        family="siglip",
        logit_scale=112.6689,
    )
}


def validate_precision(precision: str | None) -> None:
    """Raise `RefusedError` unless `precision` is None or a value of `Precision`."""
    if precision not in (None, *get_args(Precision)):
        raise RefusedError(f"--precision must be auto, float32, int8 or fp8, not {precision!r}.")


def select_model(name: str | None, precision: Precision | None, default: ModelSpec) -> ModelSpec:
    """Return the spec for `--model` and `--precision`.

    Args:
        name: The value of `--model`, or None for the weights of `default`.
        precision: The value of `--precision`, or None for the precision of `default`.
        default: The spec of the run, of the reference or of the device's default model.

    Raises:
        RefusedError: `name` cannot be resolved, or it has the weights of `default`, and that spec
            was stored with the features of another family.
    """
    spec = resolve_model(name, default) if name else default
    if spec is default:
        validate_family(default, find_current_family(default))
    elif spec.revision == default.revision:
        validate_family(default, spec.family)
    return spec.with_precision(precision or default.precision)


def find_current_family(spec: ModelSpec) -> ModelFamily:
    """Return the family that the weights of a stored `spec` resolve to now."""
    # Only the workers need a model directory, and they validate its family again.
    if spec.pinned_name or not (spec.file or Path(spec.source, CONFIG_FILE).is_file()):
        return spec.family
    return detect_family(read_model_config(spec))


def validate_family(spec: ModelSpec, current_family: ModelFamily) -> None:
    """Raise `RefusedError` if a stored `spec` has other features than its weights give now."""
    if spec.family != current_family:
        difference = FAMILY_DIFFERENCES.get(current_family, "its config has changed")
        raise RefusedError(
            f"The reference for {spec.name} needs a new fit, because {difference}. Run "
            "`shardscan fit` or `shardscan scan` with --model, a new --out and no --reference. "
            "The stored scores remain readable."
        )


def resolve_model(name: str, pinned_spec: ModelSpec | None = None) -> ModelSpec:
    """Resolve a value of `--model` to exact weights.

    Args:
        name: A key of `PINNED_MODELS`, `ARCHITECTURE:TAG`, `hf-hub:OWNER/REPOSITORY`, or the path
            of a model directory. Unpinned weights are downloaded, which determines their commit.
        pinned_spec: An earlier result. It is returned if it is a hub model with this `name`,
            so that the name keeps its commit.

    Raises:
        RefusedError: `name` identifies no weights, or the download failed.
    """
    if pinned_spec and pinned_spec.file and pinned_spec.name == name:
        return pinned_spec
    if (normalized_name := name.replace("/", "-")) in PINNED_MODELS:  # OpenAI writes ViT-B/32
        return PINNED_MODELS[normalized_name]
    if (directory := Path(name).expanduser()).is_dir():
        return _resolve_directory(directory.resolve())
    if name.startswith(HUB_PREFIX):
        return _resolve_hub_name(name)
    if ":" in name:
        return _resolve_tag(name)
    raise RefusedError(
        f"Unknown model {name!r}. --model must be {', '.join(PINNED_MODELS)}, an open_clip model "
        "with its weights tag (ViT-H-14:laion2b_s32b_b79k), hf-hub:OWNER/REPOSITORY, or a "
        f"directory that contains {CONFIG_FILE} and weights."
    )


def locate_weights(spec: ModelSpec) -> Path:
    """Return the local weights file or model directory, after a download if necessary.

    Raises:
        RefusedError: The download failed, or the directory does not match `spec.revision`.
    """
    if spec.file:
        return _download_model_file(spec, spec.file)
    directory = Path(spec.source)
    if _compute_directory_digest(directory) != spec.revision:
        raise RefusedError(
            f"The weights in {directory} have changed since the run or reference was created. "
            "Restore them, or scan into a new --out with a new reference."
        )
    return directory


def read_model_config(spec: ModelSpec) -> dict[str, Any]:
    """Return the `model_cfg` that open_clip builds the model of `spec` from.

    Raises:
        RefusedError: The config cannot be downloaded or parsed.
    """
    if spec.architecture:
        import open_clip  # the import takes seconds

        return dict(open_clip.get_model_config(spec.architecture) or {})
    path = _download_model_file(spec, CONFIG_FILE) if spec.file else Path(spec.source, CONFIG_FILE)
    try:
        return {**json.loads(path.read_bytes())["model_cfg"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise RefusedError(f"Cannot read model_cfg in {path}: {describe_error(error)}") from error


def locate_tokenizer(spec: ModelSpec) -> Path | None:
    """Return the directory of the tokenizer that accompanies the weights, after a download.

    Returns:
        None if open_clip finds the tokenizer itself, or if a model directory lacks the files.

    Raises:
        RefusedError: The download failed.
    """
    config, names = read_model_config(spec), (TOKENIZER_CONFIG_FILE, TOKENIZER_FILE)
    if not get_text_config(config).get("hf_tokenizer_name"):
        return None
    if not spec.file:
        directory = Path(spec.source)
        return directory if all((directory / name).is_file() for name in names) else None
    if spec.architecture and not uses_subword_tokenizer(config):
        return None
    paths = [_download_model_file(spec, name) for name in names]
    return paths[0].parent


def _download_model_file(spec: ModelSpec, file_name: str) -> Path:
    return download_file(spec.source, (file_name,), spec.revision, DOWNLOAD_HINT).path


def _list_weights_files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.glob("*") if path.suffix in WEIGHTS_EXTENSIONS)


def _compute_directory_digest(directory: Path) -> str:
    weight_paths = _list_weights_files(directory)
    if not weight_paths or not (directory / CONFIG_FILE).is_file():
        raise RefusedError(
            f"{directory} is not a model directory: it must contain {CONFIG_FILE} and "
            f"{WEIGHTS_FILES[0]}. If the model has moved, pass its new path with --model."
        )
    return compute_files_digest([directory / CONFIG_FILE, *weight_paths])


def _resolve_directory(directory: Path) -> ModelSpec:
    revision = _compute_directory_digest(directory)
    spec = ModelSpec(name=directory.name, source=str(directory), revision=revision)
    paths = [*(directory / name for name in WEIGHTS_FILES), *_list_weights_files(directory)]
    return _add_family(spec, next(filter(Path.is_file, paths)))


def _resolve_hub_name(name: str) -> ModelSpec:
    repository = name.removeprefix(HUB_PREFIX)
    if not is_hub_name(repository):
        raise RefusedError(f"--model {name!r} must have the form {HUB_PREFIX}OWNER/REPOSITORY.")
    if spec := _find_pinned_spec(repository):
        return spec
    hint = f"The repository must be an open_clip model, with {CONFIG_FILE}. {DOWNLOAD_HINT}"
    revision = download_file(repository, (CONFIG_FILE,), None, hint).commit
    path = download_file(repository, WEIGHTS_FILES, revision, DOWNLOAD_HINT).path
    spec = ModelSpec(name=name, source=repository, revision=revision, file=path.name)
    return _add_family(spec, path)


def _resolve_tag(name: str) -> ModelSpec:
    import open_clip  # the import takes seconds

    architecture, _, tag = name.partition(":")
    config = open_clip.get_pretrained_cfg(architecture, tag)
    if not config:
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(architecture))
        raise RefusedError(
            f"open_clip has no weights {name!r}. "
            + (f"Tags for {architecture}: {tags}." if tags else "See open_clip.list_pretrained().")
        )
    repository, _, file_name = config["hf_hub"].rpartition("/")
    if spec := _find_pinned_spec(repository):
        return spec
    file_names = (file_name,) if file_name else WEIGHTS_FILES
    weights_file = download_file(repository, file_names, None, DOWNLOAD_HINT)
    spec = ModelSpec(
        name=name,
        source=repository,
        revision=weights_file.commit,
        architecture=architecture,
        tag=tag,
        file=weights_file.name,
    )
    return _add_family(spec, weights_file.path)


def _find_pinned_spec(repository: str) -> ModelSpec | None:
    specs = (spec for spec in PINNED_MODELS.values() if spec.source.lower() == repository.lower())
    return next(specs, None)


def _add_family(spec: ModelSpec, weights_path: Path) -> ModelSpec:
    """Return `spec` with its family and, for a SigLIP model, the logit scale that it learned."""
    family = detect_family(read_model_config(spec))
    logit_scale = _read_logit_scale(weights_path) if family == "siglip" else CLIP_LOGIT_SCALE
    return spec.model_copy(update={"family": family, "logit_scale": logit_scale})


def _read_logit_scale(path: Path) -> float:
    from open_clip.factory import load_state_dict
    from safetensors import safe_open

    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                log_scale = file.get_tensor("logit_scale")
        else:
            log_scale = load_state_dict(str(path))["logit_scale"]
        return round(math.exp(log_scale.item()), LOGIT_SCALE_DECIMALS)
    except Exception as error:  # torch raises arbitrary types for a bad checkpoint
        raise RefusedError(f"Cannot read logit_scale in {path}: {describe_error(error)}") from error
