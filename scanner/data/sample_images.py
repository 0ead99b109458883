"""Captioned sample images that need no download, because scikit-image installs them."""

from importlib.metadata import distribution
from pathlib import Path

# Captions by file name, written for this project. Every image is CC0 or has no known copyright,
# and `skimage.data` credits each.
SAMPLE_CAPTIONS = {
    "astronaut.png": "An astronaut in an orange suit smiles in front of a flag.",
    "chelsea.png": "A close-up of a tabby cat's face.",
    "coffee.png": "A cup of espresso on a saucer with a spoon.",
    "rocket.jpg": "A rocket stands on its launch pad at dusk.",
    "camera.png": "A man looks through a camera on a tripod.",
    "brick.png": "A brick wall in black and white.",
    "coins.png": "Rows of old coins on a dark background.",
    "grass.png": "Grass seen from above in black and white.",
    "gravel.png": "A patch of gravel.",
    "hubble_deep_field.jpg": "Thousands of distant galaxies in a black sky.",
    "retina.jpg": "A medical photograph of the back of an eye.",
    "text.png": "Handwritten equations on lined paper.",
}


def read_sample_image(name: str) -> bytes:
    """Return the encoded image for a key of `SAMPLE_CAPTIONS`, without importing scikit-image."""
    return Path(str(distribution("scikit-image").locate_file(f"skimage/data/{name}"))).read_bytes()
