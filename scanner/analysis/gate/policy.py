"""The quality gate's policy: its limits, and the YAML file that sets them.

`schemas/policy.json` is generated from these models, so their class and field names are public.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Self

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WithJsonSchema

from scanner.errors import RefusedError, describe_error
from scanner.storage.location import Location
from scanner.utils.text import format_suggestion

ANY_REASON = "any"
MAX_POLICY_FILE_BYTES = 1 << 20
MAX_REPORTED_ERRORS = 10
PERCENTAGE_PATTERN = r"^\d+(\.\d+)? ?%$"


def _parse_fraction(value: object) -> float:
    text = str(value).strip() if isinstance(value, str | float | int) else ""
    try:
        fraction = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        fraction = None
    if fraction is None or not 0 <= fraction <= 1:
        raise ValueError(
            "must be a fraction from 0 to 1, such as 0.05, or a percentage, such as 5%"
        )
    return fraction


_FRACTION_SCHEMA = WithJsonSchema(
    {
        "anyOf": [
            {"type": "number", "minimum": 0, "maximum": 1},
            {"type": "string", "pattern": PERCENTAGE_PATTERN},
        ]
    }
)
Fraction = Annotated[float, BeforeValidator(_parse_fraction), _FRACTION_SCHEMA]
# None means that the key was omitted. An explicit null is probably a mistake, and is rejected.
OptionalFraction = Annotated[float | None, BeforeValidator(_parse_fraction), _FRACTION_SCHEMA]


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


class Limits(_StrictModel):
    """The maximum fractions of rows that pass. An omitted limit has its default; 1 disables it."""

    flagged: OptionalFraction = Field(default=None, description="For rows that have any reason.")
    unreadable_rows: OptionalFraction = Field(
        default=None, description="For rows whose status is not ok."
    )
    drift: OptionalFraction = Field(
        default=None, description="For rows that are more anomalous than the reference's."
    )
    reasons: dict[str, Fraction] = Field(
        default={},
        description=f"For rows with each reason. `{ANY_REASON}` applies to each unlisted reason. "
        "1 for a listed reason also exempts its rows from `flagged`.",
    )
    where: dict[str, Fraction] = Field(
        default={},
        description="For rows that match each SQL condition on the audit view, such as "
        "`aesthetic_score < 4`.",
    )


class LossLimits(_StrictModel):
    """The maximum fractions of the baseline's rows. The baseline is the last night that passed."""

    rows: Fraction = Field(default=0, description="For rows that were removed.")
    captions: Fraction = Field(default=0, description="For rows that no longer have a caption.")
    labels: Fraction = Field(default=0, description="For rows that no longer have a label.")


class Policy(_StrictModel):
    """The conditions that a run must meet to pass shardscan's quality gate."""

    set: Limits = Field(default=Limits(), description="Limits for the dataset as a whole.")
    shard: Limits = Field(default=Limits(), description="Limits for each individual shard.")
    changed_shard: Limits = Field(
        default=Limits(),
        description="Further limits for each shard with rows that are new or changed since the "
        "last night that passed.",
    )
    lost: LossLimits = Field(
        default=LossLimits(), description="Limits on losses since the last night that passed."
    )
    unreadable_shards: int = Field(
        default=0, ge=0, description="The maximum number of shards with a read error."
    )
    min_rows: int = Field(default=1, ge=0, description="The minimum number of rows in the run.")
    allow_unfinished: bool = Field(
        default=False, description="Whether an unfinished scan can pass."
    )
    allow_for_chance: bool = Field(
        default=False,
        description="Whether an explicit limit tolerates an excess that is not statistically "
        "significant. The default limits always do.",
    )

    @classmethod
    def load(cls, policy_file: Location | None) -> Self:
        """Read and validate a policy.

        Args:
            policy_file: A YAML file, or None for the default policy.

        Raises:
            RefusedError: The file is missing, larger than MAX_POLICY_FILE_BYTES, not valid YAML, or
                not a valid policy.
            StorageError: The file cannot be read.
        """
        if policy_file is None:
            return cls()
        option = f"--policy {policy_file}"
        if (
            policy_file.get_entry_type() != "file"
            or policy_file.get_version().size > MAX_POLICY_FILE_BYTES
        ):
            raise RefusedError(f"{option} is not a YAML file of at most 1 MB.")
        try:
            document = yaml.load(policy_file.read_bytes(), _UniqueKeyLoader)
            if not isinstance(document, dict):
                raise RefusedError(f"{option} sets no limit. Add keys such as `min_rows: 1000`.")
            return cls.model_validate(document)
        except (yaml.YAMLError, RecursionError) as error:
            message = describe_error(error).partition(": ")[2]
            message = message.replace('in "<byte string>", ', "at ")
            raise RefusedError(f"{option} is not valid YAML: {message}") from None
        except ValidationError as error:
            messages = map(_format_validation_error, error.errors()[:MAX_REPORTED_ERRORS])
            raise RefusedError("\n  ".join([f"{option} is invalid:", *messages])) from None

    @property
    def conditions(self) -> list[str]:
        """The distinct keys of `where` in all sections."""
        return [*(self.set.where | self.shard.where | self.changed_shard.where)]

    @property
    def referenced_reasons(self) -> list[str]:
        """The reasons that have an explicit limit, sorted."""
        reasons = {*self.set.reasons, *self.shard.reasons, *self.changed_shard.reasons}
        return sorted(reasons - {ANY_REASON})


class _UniqueKeyLoader(yaml.SafeLoader):
    """Rejects duplicate keys. PyYAML silently keeps the last one, which would drop a limit."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen_keys = set()
        for key_node, _ in node.value:
            key = str(key_node.value)
            if key in seen_keys:
                raise yaml.MarkedYAMLError(None, None, f"duplicate key {key}", key_node.start_mark)
            seen_keys.add(key)
        return super().construct_mapping(node, deep)


def _format_validation_error(details: Mapping[str, Any]) -> str:
    *parent_keys, key = map(str, details["loc"])
    key_path = ".".join([*parent_keys, key])
    if details["type"] == "extra_forbidden":
        if not parent_keys and key in Limits.model_fields:
            return f"{key} must be indented under set: or shard:."
        section_type = LossLimits if parent_keys == ["lost"] else Limits
        valid_keys = (section_type if parent_keys else Policy).model_fields
        return f"Unknown key {key_path}. {format_suggestion(key, valid_keys)}"
    if details["type"] in ("model_type", "dict_type"):
        return f"{key_path} must be a mapping of keys to limits, indented below it."
    message = details["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return f"{key_path} {message}, not {_format_yaml_value(details['input'])}."


def _format_yaml_value(value: object) -> str:
    match value:
        case None:
            return "an empty value"
        case list():
            return "a list"
        case dict():
            return "a mapping"
        case str():
            return f"the string {value!r}"
        case _:
            return str(value)
