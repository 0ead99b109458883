"""One detection method per module. `CHECKS` collects every module's own `CHECKS`, by name."""

from importlib import import_module
from pkgutil import iter_modules

from scanner.checks.base import Check, validate_checks

CHECKS: list[Check] = sorted(
    (
        check
        for module in iter_modules(__path__)
        for check in import_module(f"{__name__}.{module.name}").CHECKS
    ),
    key=lambda check: check.name,
)
validate_checks(CHECKS)
