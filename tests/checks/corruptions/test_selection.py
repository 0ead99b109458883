"""The synthetic corruptions, as rows are assigned to them."""

import pytest

from scanner.checks.corruptions.selection import (
    IMAGE_CORRUPTIONS,
    corrupt_image,
    select_corruption_index,
)
from tests.support import make_image


@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (17, 40), (700, 600)])
def test_every_corruption_is_deterministic_and_accepts_any_size(size):
    image = make_image(0).resize(size)
    row_by_corruption = {select_corruption_index("image", "a", row): row for row in range(300)}
    assert len(row_by_corruption) == len(IMAGE_CORRUPTIONS)
    outputs = [corrupt_image(image, "a", row) for row in row_by_corruption.values()]
    assert outputs == [corrupt_image(image, "a", row) for row in row_by_corruption.values()]
    assert {output.mode for output in outputs} == {"RGB"}
    if min(size) > 1:
        assert len({output.tobytes() for output in outputs}) == len(IMAGE_CORRUPTIONS)
