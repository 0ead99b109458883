"""Reads an image file that is passed as a command argument."""

from PIL import Image

from scanner.data.decoding.decoder import decode_image
from scanner.data.paths import read_file
from scanner.errors import RefusedError
from scanner.schema import MAX_FILE_BYTES, Status
from scanner.storage.location import Location, PathLike


def read_image_file(path: PathLike) -> Image.Image:
    """Read and decode an image with the same decoder and limits as a scan.

    Raises:
        RefusedError: A scan would give the image a status other than `ok`.
        StorageError: The file cannot be read.
    """
    location = Location.parse(path)
    with location.translate_errors("read"):
        image_bytes = read_file(location.url, MAX_FILE_BYTES)
    image = image_bytes if isinstance(image_bytes, Status) else decode_image(image_bytes)
    if isinstance(image, Status):
        raise RefusedError(f"The image {location} cannot be used: {image.replace('_', ' ')}.")
    return image
