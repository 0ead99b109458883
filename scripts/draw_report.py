"""Render docs/report.jpg: python -m scripts.draw_report

It scans random crops of scikit-image's sample images, which may be redistributed. One shard is
blurred.
"""

import io
import sys
import tempfile
from pathlib import Path
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageFilter

import scanner
from scanner.data.sample_images import SAMPLE_CAPTIONS, read_sample_image
from scripts.browser import CHROMIUM_MISSING_MESSAGE, find_chromium, open_browser

SCREENSHOT_PATH = Path(__file__).resolve().parents[1] / "docs/report.jpg"
IMAGE_NAMES = ("chelsea.png", "coffee.png", "astronaut.png", "rocket.jpg")
SHARD_COUNT = 4
ROWS_PER_SHARD = 24
BLURRED_SHARD_INDEX = 2
VIEWPORT_WIDTH = 1100


def crop_and_blur(image_name: str, blur_radius: float, rng: Random) -> bytes:
    """Return a randomly cropped and blurred sample image, as a JPEG."""
    image = Image.open(io.BytesIO(read_sample_image(image_name))).convert("RGB")
    left, top, right, bottom = (rng.randint(0, min(image.size) // 8) for _ in range(4))
    image = image.crop((left, top, image.width - right, image.height - bottom))
    image = image.filter(ImageFilter.GaussianBlur(blur_radius))
    image.save(buffer := io.BytesIO(), "JPEG", quality=90)
    return buffer.getvalue()


def write_report(directory: Path) -> Path:
    """Write and scan the dataset below `directory`, and return the path of its HTML report."""
    rng, image_names = Random(0), IMAGE_NAMES * (ROWS_PER_SHARD // len(IMAGE_NAMES))
    (data_directory := directory / "data").mkdir()
    for shard_index in range(SHARD_COUNT):
        is_blurred = shard_index == BLURRED_SHARD_INDEX
        columns = {
            "image": [
                crop_and_blur(name, rng.uniform(1, 7) * is_blurred, rng) for name in image_names
            ],
            "caption": [SAMPLE_CAPTIONS[name] for name in image_names],
        }
        pq.write_table(pa.table(columns), data_directory / f"part-{shard_index}.parquet")
    scanner.scan(data_directory, directory / "run", device="cpu", duplicates=False)
    html_path = Path(scanner.report(directory / "run").html)
    html_path.write_text(html_path.read_text("utf-8").replace(f"{directory}/", ""), "utf-8")
    return html_path


def capture_screenshot(chromium_path: str, html_path: Path) -> None:
    """Save the report, down to the end of its first gallery, to `SCREENSHOT_PATH`."""
    with open_browser(chromium_path) as browser:
        page = browser.new_page(viewport={"width": VIEWPORT_WIDTH, "height": 800})
        page.goto(html_path.as_uri())
        gallery_box = page.locator(".gallery").first.bounding_box()
        assert gallery_box
        height = int(gallery_box["y"] + gallery_box["height"])
        page.set_viewport_size({"width": VIEWPORT_WIDTH, "height": height})
        page.screenshot(path=SCREENSHOT_PATH, quality=85)


def main() -> None:
    chromium_path = find_chromium() or sys.exit(CHROMIUM_MISSING_MESSAGE)
    with tempfile.TemporaryDirectory() as directory:
        capture_screenshot(chromium_path, write_report(Path(directory)))
    print(f"Wrote {SCREENSHOT_PATH}.")


if __name__ == "__main__":
    main()
