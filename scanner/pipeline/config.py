"""The options of `fit`, `scan` and `nightly`, each declared once.

A field gives an option's name, type and default, and its `Option` gives the help text, the
command-line syntax and the validation. `scanner.cli.options` generates the command-line arguments
from the fields, and `scanner.pipeline.signature` the Python keywords.

`--help` imports this module, so it imports everything slow inside functions.
"""

# `_declare_field` returns a `dataclasses.field`, not a shared default value.
# ruff: noqa: RUF009

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, Field, dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal

from scanner.errors import RefusedError

if TYPE_CHECKING:
    from scanner.checks.reference.config import FitOptions
    from scanner.data.columns import ColumnOptions
    from scanner.execution.executor import Device
    from scanner.models.diffusion.config import LatentName
    from scanner.models.weights import Precision
    from scanner.scorers.base import Scorer
    from scanner.storage.location import PathLike

MAX_PICTURE_COUNT = 10_000


@dataclass(frozen=True)
class Option:
    """The description, command-line syntax and validation of one config field.

    Attributes:
        description: The help text.
        metavar: The placeholder for the value in `--help`. None for a Boolean flag.
        default_description: The effective default, for the help text.
        parse: Converts the command-line text to the field's type.
        kind: How the command line collects values. `positional` takes one or more, `list` may be
            repeated, and `mapping` may be repeated and takes NAME=VALUE.
        flag: The option's spelling, if it differs from the field's name in kebab case.
        validate: Raises RefusedError for an invalid value. It is not called for None.
    """

    description: str
    metavar: str | None = None
    _: KW_ONLY
    default_description: str | None = None
    parse: Callable[[str], object] = str
    kind: Literal["scalar", "positional", "list", "mapping"] = "scalar"
    flag: str | None = None
    validate: Callable[[Any], None] | None = None

    @property
    def help(self) -> str:
        """The description, followed by the default if there is one."""
        if self.default_description is None:
            return self.description
        return f"{self.description} (default: {self.default_description})"


def _validate_precision(precision: str) -> None:
    from scanner.models.weights import validate_precision

    validate_precision(precision)


def _validate_false_alarm_rate(false_alarm_rate: float) -> None:
    from scanner.runs.loading import validate_false_alarm_rate

    validate_false_alarm_rate(false_alarm_rate)


def _validate_duplicate_threshold(duplicate_threshold: float) -> None:
    from scanner.runs.loading import validate_duplicate_threshold

    validate_duplicate_threshold(duplicate_threshold)


def _validate_sd_rows(sd_rows: int | str) -> None:
    if sd_rows != "all" and (isinstance(sd_rows, str) or sd_rows < 0):
        raise RefusedError(f"--sd-rows must be a number of rows, or all, not {sd_rows!r}.")


def _validate_pictures(pictures: int) -> None:
    if not 0 <= pictures <= MAX_PICTURE_COUNT:
        raise RefusedError(f"--pictures must be from 0 to {MAX_PICTURE_COUNT:,}, not {pictures}.")


def _validate_keep_nights(keep_nights: int) -> None:
    if keep_nights < 1:
        raise RefusedError(f"--keep-nights must be at least 1, not {keep_nights}.")


def _create_column_option(role: str) -> Option:
    return Option(
        f"the name of the {role} column, or none",
        "C",
        default_description="detected by type and name",
    )


def _declare_field(option: Option, default: Any = None) -> Any:
    """Return a dataclass field that has a default, with `option` as its metadata."""
    return field(default=default, metadata={"option": option})


@dataclass(frozen=True)
class FitConfig:
    """The arguments of `fit`.

    Construction validates nothing, so that `nightly` can record an invalid value as its outcome.
    `validate` checks single values. The rules for the fit's options are in `parse_fit_options`,
    and `Executor` checks `device` and `workers`, which `export` shares.
    """

    data: PathLike | Sequence[PathLike] = field(
        metadata={
            "option": Option(
                "shards, archives, tables of captions, Delta, Iceberg or Lance tables, directories "
                "of those or of images, or glob and brace patterns",
                "DATA",
                kind="positional",
            )
        }
    )
    out: PathLike = field(
        metadata={"option": Option("the directory or URL to write the reference to", "REF")}
    )
    _: KW_ONLY
    image_column: str | None = _declare_field(_create_column_option("image"))
    caption_column: str | None = _declare_field(_create_column_option("caption"))
    id_column: str | None = _declare_field(_create_column_option("id"))
    label_column: str | None = _declare_field(_create_column_option("label"))
    image_root: PathLike | None = _declare_field(
        Option("another directory that image paths in the data may start from or lead into", "DIR")
    )
    metadata_sql: str | None = _declare_field(
        Option(
            "a DuckDB query on the files in DATA, which returns image paths with their captions, "
            "ids or labels; or none",
            "SQL",
        )
    )
    model: PathLike | None = _declare_field(
        Option(
            "ViT-L-14, ViT-B-16, ViT-B-32, ViT-B-16-SigLIP2, an open_clip ARCHITECTURE:TAG or "
            "hf-hub:OWNER/REPOSITORY, or a directory",
            "M",
            default_description="ViT-L-14 with a GPU, ViT-B-32 without",
        )
    )
    precision: Precision | None = _declare_field(
        Option(
            "auto: the fastest path that gives float32's scores; float32: no approximations; "
            "int8: INT8 wherever it is supported, with the same reference as auto; "
            "fp8: for recent GPUs, less accurate, with a reference fitted in fp8",
            "P",
            default_description="auto",
            validate=_validate_precision,
        )
    )
    sample_rows: int | None = _declare_field(
        Option(
            "the maximum number of rows to fit the reference on",
            "N",
            default_description="50000 with a GPU, 3000 without",
            parse=int,
        )
    )
    faults: Mapping[str, PathLike] | None = _declare_field(
        Option(
            "also learn the defect image_NAME from the example shards in DATA, for each NAME",
            "NAME=DATA",
            kind="mapping",
            flag="--fault",
        )
    )
    trusted: bool = _declare_field(
        Option("DATA is known to be clean: exclude no row from the fit as an outlier"), False
    )
    classes: PathLike | None = _declare_field(
        Option(
            "a file of class names, or of ids with names: predict the classes, and flag images of "
            "other classes. Labels are checked without it too",
            "FILE",
        )
    )
    latent: LatentName | None = _declare_field(
        Option(
            "the denoiser's input: clip, pixels or stable-diffusion",
            "L",
            default_description="clip",
        )
    )
    epochs: int | None = _declare_field(
        Option(
            "training epochs of the pixels or stable-diffusion denoiser",
            "N",
            default_description="1 with --prior, otherwise 10",
            parse=int,
        )
    )
    sd_model: PathLike | None = _declare_field(
        Option(
            "a hub name or a diffusers directory, for the stable-diffusion latent",
            "M",
            default_description="Stable Diffusion 1.5",
        )
    )
    prior: PathLike | None = _declare_field(
        Option(
            "a hub name or a diffusers directory with a DDPM, which the pixels latent fine-tunes",
            "M",
            default_description="train from scratch",
        )
    )
    device: Device = _declare_field(
        Option("auto, cpu or cuda", "D", default_description="auto"), "auto"
    )
    workers: int | None = _declare_field(
        Option(
            "the number of worker processes",
            "N",
            default_description="one for each GPU, or enough to use all cores",
            parse=int,
        )
    )
    quiet: bool = _declare_field(Option("show no progress"), False)

    def validate(self) -> None:
        """Run each option's validator.

        Raises:
            RefusedError: A value is invalid.
        """
        for config_field, option in iter_options(type(self)):
            value = getattr(self, config_field.name)
            if option.validate and value is not None:
                option.validate(value)

    def parse_fit_options(self) -> FitOptions:
        """Return the options that determine the reference, without applying defaults.

        Raises:
            RefusedError: A value or a combination of values is invalid.
        """
        from scanner.checks.reference.config import FitOptions

        return FitOptions.parse(
            sample_rows=self.sample_rows,
            faults=self.faults,
            trusted=self.trusted,
            classes=self.classes,
            latent=self.latent,
            epochs=self.epochs,
            sd_model=self.sd_model,
            prior=self.prior,
        )

    def parse_column_options(self, keep: str | Sequence[str] | None = None) -> ColumnOptions:
        """Return the options that select the input columns.

        Args:
            keep: The source columns to copy into `scores`, which only a scan has.

        Raises:
            RefusedError: `image_root` is not a directory.
        """
        from scanner.data.columns import ColumnOptions

        return ColumnOptions.from_arguments(
            image=self.image_column,
            caption=self.caption_column,
            id=self.id_column,
            label=self.label_column,
            keep=keep,
            image_root=self.image_root,
            metadata_sql=self.metadata_sql,
        )

    @property
    def model_name(self) -> str | None:
        """`model` as a string."""
        return None if self.model is None else str(self.model)


@dataclass(frozen=True)
class ScanConfig(FitConfig):
    """The arguments of `scan`. None means the run's own value, or the default in a new run."""

    out: PathLike = field(
        metadata={"option": Option("the directory or URL to write the run to", "RUN")}
    )
    _: KW_ONLY
    reference: PathLike | None = _declare_field(
        Option(
            "the fitted reference to score against",
            "REF",
            default_description="the run's own, fitted on a sample of DATA",
        )
    )
    keep: str | Sequence[str] | None = _declare_field(
        Option(
            "source columns to copy into the scores view",
            "COLUMN[,COLUMN...]",
            kind="list",
            parse=lambda text: text.split(","),
        )
    )
    scorers: str | type[Scorer] | Sequence[str | type[Scorer]] | None = _declare_field(
        Option(
            "your own Scorer class, whose columns are added to the scores view, or none",
            "MODULE:CLASS",
            default_description="those of the previous scan",
            kind="list",
            parse=lambda text: [text],
            flag="--scorer",
        )
    )
    embeddings: bool | None = _declare_field(
        Option(
            "store the whitened embeddings, 2 to 3 kB per row",
            default_description="enabled in a new run",
        )
    )
    duplicates: bool | None = _declare_field(
        Option(
            "detect duplicate images and boilerplate captions",
            default_description="enabled in a new run",
        )
    )
    sd_rows: int | Literal["all"] | None = _declare_field(
        Option(
            "the number of rows with the highest ood_score that Stable Diffusion scores",
            "N|all",
            default_description="1000",
            parse=lambda text: int(text) if text.isdecimal() else text,
            validate=_validate_sd_rows,
        )
    )
    pictures: int | None = _declare_field(
        Option(
            "the number of worst reconstructions to render into RUN/pictures; not for the clip "
            "latent",
            "N",
            parse=int,
            validate=_validate_pictures,
        )
    )
    false_alarm_rate: float | None = _declare_field(
        Option(
            "the fraction of clean rows that the statistical checks flag",
            "FRACTION",
            default_description="the value stored by the previous scan, or 0.02",
            parse=float,
            validate=_validate_false_alarm_rate,
        )
    )
    paper_rule: bool | None = _declare_field(
        Option("also flag a reconstruction error above the largest among the reference's rows")
    )
    duplicate_threshold: float | None = _declare_field(
        Option(
            "the lowest similarity, from 0.5 to 1, at which an image duplicates another",
            "SIMILARITY",
            default_description="the value stored by the previous scan, or 0.8",
            parse=float,
            validate=_validate_duplicate_threshold,
        )
    )
    ignore_reasons: str | Sequence[str] | None = _declare_field(
        Option(
            "a reason that flags no row, such as image_watermarked, or none",
            "REASON",
            default_description="those stored by the previous scan",
            kind="list",
            parse=lambda text: [text],
            flag="--ignore-reason",
        )
    )


@dataclass(frozen=True, kw_only=True)
class NightlyConfig(ScanConfig):
    """The arguments of `nightly`."""

    policy: PathLike | None = _declare_field(Option("a YAML file with the gate's limits", "FILE"))
    keep_nights: int | None = _declare_field(
        Option(
            "the number of snapshots to retain in RUN/nights",
            "N",
            default_description="the previous value, or 30",
            parse=int,
            validate=_validate_keep_nights,
        )
    )
    accept_changes: bool = _declare_field(
        Option(
            "accept a planned change: this job skips the limits that compare with the last night "
            "that passed, and later jobs compare with this one if it passes"
        ),
        False,
    )


def iter_options(config_type: type[FitConfig]) -> Iterator[tuple[Field[Any], Option]]:
    """Yield each field of `config_type` with its `Option`, in declaration order."""
    for config_field in fields(config_type):
        yield config_field, config_field.metadata["option"]
