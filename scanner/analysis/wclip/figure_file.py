"""The output file of a matplotlib figure."""

import io
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from scanner.errors import RefusedError
from scanner.storage.location import Location, PathLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIGURE_EXTENSIONS = (".png", ".jpg", ".jpeg", ".svg", ".pdf")


class FigureFile:
    """A validated output path. Create it before any expensive work, so that a bad path fails fast.

    Args:
        path: A file path or URL, whose extension selects the format.

    Raises:
        RefusedError: `path` is a directory, or its extension is not in FIGURE_EXTENSIONS.
    """

    def __init__(self, path: PathLike) -> None:
        self.location = Location.parse(path)
        self._extension = PurePosixPath(self.location.name).suffix.lower()
        if (
            self._extension not in FIGURE_EXTENSIONS
            or self.location.get_entry_type() == "directory"
        ):
            raise RefusedError(
                f"Cannot save a figure as {self.location}: specify a file with one of the "
                f"extensions {', '.join(FIGURE_EXTENSIONS)}."
            )

    def save_figure(self, figure: "Figure") -> None:
        """Render `figure` and write it to the file."""
        buffer = io.BytesIO()
        figure.savefig(buffer, format=self._extension.removeprefix("."))
        self.location.write_bytes(buffer.getvalue())
