"""The regular expressions of the caption rules."""

import pytest

from scanner.checks.methods.caption_patterns import EMPTY_PATTERN, FILE_NAME_PATTERN


@pytest.mark.parametrize(
    ("pattern", "positives", "negatives"),
    [
        (
            EMPTY_PATTERN,
            ["", "-", "...", "null", "None", "NaN", "N/A", "\u200b", "[]", '""'],
            ["0", "猫", "🐈", "a", "None of them", "nano"],
        ),
        (
            FILE_NAME_PATTERN,
            [
                *("IMG_0042.jpg", "DSC01234", "_DSC0001", "my dog (2).PNG", "P1010042", "image001"),
                *("photos/2019/été.jpeg", r"C:\Users\me\cat.webp", "https://example.org/a?b=1"),
                *("Screenshot 2021-03-04 at 10.11.12", "d41d8cd98f00b204e9800998ecf8427e"),
                *("PXL_20210101_101010123", "8391204751_2f3a9c01bd_z"),
            ],
            [
                *("A dog.", "Photo 1950s of a street", "Boeing 747", "image of 100 cats", "1984"),
                *("A screenshot of a phone", "A man saves his work in the format .png"),
                "P51 Mustang",
            ],
        ),
    ],
    ids=["empty", "file_name"],
)
def test_pattern_matches_only_positives(pattern, positives, negatives):
    assert [caption for caption in positives if not pattern.fullmatch(caption)] == []
    assert [caption for caption in negatives if pattern.fullmatch(caption)] == []
