"""Assigns each row one corruption, seeded by its shard and row so that all machines agree."""

from random import Random

from PIL import Image, ImageOps

from scanner.checks.corruptions.benign_augmentations import BENIGN_AUGMENTATIONS
from scanner.checks.corruptions.caption import CAPTION_CORRUPTIONS_BY_REASON
from scanner.checks.corruptions.image import IMAGE_CORRUPTIONS_BY_REASON
from scanner.checks.corruptions.padding import find_content_box

BENIGN_REASON = "image_harmless"
_IMAGE_GROUPS = IMAGE_CORRUPTIONS_BY_REASON | {BENIGN_REASON: BENIGN_AUGMENTATIONS}
IMAGE_CORRUPTIONS = [corruption for group in _IMAGE_GROUPS.values() for corruption in group]
CAPTION_CORRUPTIONS = [
    corruption for group in CAPTION_CORRUPTIONS_BY_REASON.values() for corruption in group
]
# By modality, the reason of each corruption, in the same order.
CORRUPTION_REASONS = {
    "image": [reason for reason, group in _IMAGE_GROUPS.items() for _ in group],
    "caption": [reason for reason, group in CAPTION_CORRUPTIONS_BY_REASON.items() for _ in group],
}
# Noise and JPEG blocks are aligned to the pixel grid, so their appearance depends on how far the
# model downscales them. The shorter side is therefore drawn from this range.
SHORTER_SIDE_RANGE = (256, 512)
MIN_SHORTER_SIDE = 16
MAX_ASPECT_RATIO = 2


def select_corruption_index(modality: str, shard: str, row: int) -> int:
    """Return the row's index into `CORRUPTION_REASONS[modality]`."""
    return Random(f"{modality} {shard} {row}").randrange(len(CORRUPTION_REASONS[modality]))


def corrupt_image(image: Image.Image, shard: str, row: int) -> Image.Image:
    """Crop and resize an RGB image, and apply the corruption of row `row` of the shard `shard`."""
    rng, shorter_side = Random(f"{shard} {row}"), min(image.size)
    target_size = max(min(shorter_side, rng.randint(*SHORTER_SIDE_RANGE)), MIN_SHORTER_SIDE)
    width, height = (
        round(target_size * min(side / shorter_side, MAX_ASPECT_RATIO)) for side in image.size
    )
    corrupt = IMAGE_CORRUPTIONS[select_corruption_index("image", shard, row)]
    resized = ImageOps.fit(image, (width, height))
    if corrupt in BENIGN_AUGMENTATIONS or not (box := find_content_box(resized)):
        return corrupt(resized, rng)
    # A real defect precedes the padding. Rotated bars would make every portrait look sideways.
    content = resized.crop(box)
    resized.paste(ImageOps.fit(corrupt(content, rng), content.size), box)
    return resized


def corrupt_caption(caption: str, shard: str, row: int) -> str:
    """Apply the corruption of row `row` of the shard `shard`. The result may be empty."""
    corrupt = CAPTION_CORRUPTIONS[select_corruption_index("caption", shard, row)]
    return corrupt(caption, Random(f"{shard} {row}"))
