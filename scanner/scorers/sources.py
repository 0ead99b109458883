"""Finds the source code that a custom scorer depends on, without executing it."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

PACKAGE_NAME = __name__.partition(".")[0]
LIBRARY_DIRECTORY_NAMES = ("site-packages", "dist-packages")


def find_module_file(module_name: str, root_directory: Path) -> Path | None:
    """Return the source file of a module or regular package under `root_directory`, if any."""
    path = root_directory.joinpath(*module_name.split("."))
    candidates = (path / "__init__.py", path.with_name(f"{path.name}.py"))
    return next(filter(Path.is_file, candidates), None)


def read_sources(module_name: str, root_directory: Path) -> dict[str, str]:
    """Return the code of a module, and of the user's modules that it imports, transitively.

    Args:
        module_name: The module to start from.
        root_directory: The entry of `sys.path` that contains it. Modules elsewhere are libraries,
            as are all other packages if it is site-packages.

    Returns:
        By module name, the code without its comments and formatting.
    """
    is_installed = root_directory.name in LIBRARY_DIRECTORY_NAMES
    own_package = module_name.partition(".")[0]
    sources: dict[str, str] = {}
    pending_names = [module_name]
    while pending_names:
        name = pending_names.pop()
        package = name.partition(".")[0]
        is_library = package != own_package and (is_installed or package == PACKAGE_NAME)
        if not name or name in sources or is_library:
            continue
        pending_names.append(name.rpartition(".")[0])
        if file := find_module_file(name, root_directory):
            with suppress(SyntaxError):  # an import that is never executed may name such a file
                tree = ast.parse(file.read_bytes())
                sources[name] = ast.unparse(tree)
                package_parts = file.parent.relative_to(root_directory).parts
                pending_names += _iter_imported_names(tree, package_parts)
    return sources


def _iter_imported_names(tree: ast.Module, package_parts: tuple[str, ...]) -> Iterator[str]:
    """Yield the absolute name of everything that `tree` imports, also inside functions."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package_parts[: len(package_parts) + 1 - node.level] if node.level else ()
            for alias in node.names:
                yield ".".join(filter(None, [*parents, node.module, alias.name]))
