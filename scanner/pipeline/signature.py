"""Gives a command function the parameters of its config class."""

import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import cast, get_type_hints

from scanner.execution.executor import Device
from scanner.models.diffusion.config import LatentName
from scanner.models.weights import Precision
from scanner.pipeline.config import FitConfig, iter_options
from scanner.scorers.base import Scorer
from scanner.storage.location import PathLike

DOCSTRING_WIDTH = 96
# The types that `scanner.pipeline.config` imports only under TYPE_CHECKING.
_DEFERRED_TYPES = {
    "Device": Device,
    "LatentName": LatentName,
    "PathLike": PathLike,
    "Precision": Precision,
    "Scorer": Scorer,
}


def expand_config[**Parameters, Config: FitConfig, Result](
    create_config: Callable[Parameters, Config],
) -> Callable[[Callable[[Config], Result]], Callable[Parameters, Result]]:
    """Return a decorator that turns `command(config)` into `command(data, out, *, ...)`.

    Type checkers, `inspect.signature` and `help` all see the config's fields as the parameters.
    The docstring gets an `Args` section, with each option's help, before its `Returns` section.

    Args:
        create_config: The config class.
    """
    config_type = cast("type[FitConfig]", create_config)

    def decorate(command: Callable[[Config], Result]) -> Callable[Parameters, Result]:
        @functools.wraps(command)
        def call_command(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            return command(create_config(*args, **kwargs))

        field_types = get_type_hints(config_type, localns=_DEFERRED_TYPES)
        parameters = [
            parameter.replace(annotation=field_types[name])
            for name, parameter in inspect.signature(config_type).parameters.items()
        ]
        return_type = get_type_hints(command)["return"]
        vars(call_command)["__signature__"] = inspect.Signature(
            parameters, return_annotation=return_type
        )
        call_command.__annotations__ = {
            parameter.name: parameter.annotation for parameter in parameters
        } | {"return": return_type}
        call_command.__doc__ = (inspect.getdoc(command) or "").replace(
            "Returns:", f"{_format_args_section(config_type)}\n\nReturns:", 1
        )
        return call_command

    return decorate


def _format_args_section(config_type: type[FitConfig]) -> str:
    entries = (
        textwrap.fill(
            f"{config_field.name}: {option.help}.",
            DOCSTRING_WIDTH,
            initial_indent=" " * 4,
            subsequent_indent=" " * 8,
            break_on_hyphens=False,
        )
        for config_field, option in iter_options(config_type)
    )
    return "\n".join(["Args:", *entries])
