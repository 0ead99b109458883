"""Draws the image strip of `shardscan slerp`. matplotlib is imported lazily."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image, ImageOps

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

TILE_PIXELS = 224
TILE_INCHES = 1.5
DPI = 130


class Tile(NamedTuple):
    """One cell of the strip. A tile without an image is drawn as a placeholder."""

    image: Image.Image | None
    title: str


def draw_strip(
    endpoint_tiles: Sequence[Tile],
    tiles_by_space: Mapping[str, Sequence[Tile]],
    norm_drift: Mapping[str, Sequence[float]],
    embedding_size: int,
) -> "Figure":
    """Draw one row of tiles per interpolation space, above an optional plot of the norm drift.

    Args:
        endpoint_tiles: The two endpoints, which form the first column.
        tiles_by_space: The interpolation steps of each of the two spaces.
        norm_drift: The whitened norms of each series of repeated generation. May be empty.
        embedding_size: D, for the reference line at √D.
    """
    from matplotlib.figure import Figure

    step_count = max(map(len, tiles_by_space.values()))
    size_inches = (TILE_INCHES * (step_count + 1.5), TILE_INCHES * (4.4 if norm_drift else 2.4))
    figure = Figure(figsize=size_inches, dpi=DPI, layout="constrained")
    grid = figure.add_gridspec(
        3 if norm_drift else 2,
        step_count + 2,
        width_ratios=[1, 0.1, *[1] * step_count],
        height_ratios=[1, 1, 1.7] if norm_drift else None,
    )
    rows = zip(endpoint_tiles, tiles_by_space.items(), strict=True)
    for row_index, (endpoint_tile, (space_name, tiles)) in enumerate(rows):
        _draw_tile(figure.add_subplot(grid[row_index, 0]), endpoint_tile)
        for step_index, tile in enumerate(tiles):
            axes = figure.add_subplot(grid[row_index, step_index + 2])
            _draw_tile(axes, tile)
            if step_index == 0:
                axes.set_ylabel(space_name, fontweight="bold")
    if norm_drift:
        _plot_norm_drift(figure.add_subplot(grid[2, 2:]), norm_drift, embedding_size)
    return figure


def _draw_tile(axes: "Axes", tile: Tile) -> None:
    size = (TILE_PIXELS, TILE_PIXELS)
    axes.imshow(ImageOps.fit(tile.image or Image.new("RGB", size, "lightgray"), size))
    if tile.image is None:
        axes.text(0.5, 0.5, "no image", ha="center", va="center", transform=axes.transAxes)
    axes.set_title(tile.title, fontsize="small")
    axes.set(xticks=[], yticks=[])


def _plot_norm_drift(
    axes: "Axes", norm_drift: Mapping[str, Sequence[float]], embedding_size: int
) -> None:
    from matplotlib.ticker import MaxNLocator

    for label, norms in norm_drift.items():
        axes.plot(norms, marker="o", label=label)
    axes.axhline(math.sqrt(embedding_size), color="black", linestyle=":", label="√d")
    axes.set(xlabel="generations from A", ylabel="whitened norm")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
