"""One built-in scorer per module. `SCORERS` has every module's own `SCORERS`, by module name."""

from importlib import import_module
from pkgutil import iter_modules

from scanner.scorers.base import Scorer

SCORERS: list[Scorer] = [
    scorer
    for module_name in sorted(module.name for module in iter_modules(__path__))
    for scorer in import_module(f"{__name__}.{module_name}").SCORERS
]
