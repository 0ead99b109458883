"""Decides which of the image files that no table references are data."""

from typing import NamedTuple

from scanner.data.discovery_state import DiscoveryState
from scanner.data.file_types import FileType, get_parent_url, is_metadata_file, split_extension
from scanner.data.formats.image_directory import group_images_by_shard, list_sidecar_files

MIN_UNCAPTIONED_IMAGES = 20  # beside other data, fewer than this are taken for README assets


class LooseImages(NamedTuple):
    """The URLs of the images that no table references.

    Attributes:
        data: Those that form shards.
        unreferenced: Those that a table omits.
        assets: A few beside other data.
    """

    data: set[str]
    unreferenced: set[str]
    assets: set[str]


def classify_loose_images(state: DiscoveryState) -> LooseImages:
    """Classify the images, given the tables that are shards so far."""
    listing = state.listing
    images = {*listing.select_urls(FileType.IMAGE)}.difference(
        *(inspected.referenced_images for inspected in state.inspected.values()),
        *state.sidecar_files.values(),  # masks
    )
    unreferenced = images if state.column_options.query else _find_unreferenced(state, images)
    images = images - unreferenced
    assets = {
        url
        for root_files in listing.files_by_root.values()
        for url in _find_assets(state, root_files, images)
    }
    return LooseImages(images - assets, unreferenced, assets)


def add_image_directories(state: DiscoveryState, images: LooseImages) -> None:
    """Add a shard for each directory of `images.data`, and warn about the other images."""
    for inspected in state.inspected.values():
        state.supporting_files |= inspected.referenced_images
    state.add_exclusion_warning(images.unreferenced, "image", "that no row references")
    state.add_exclusion_warning(images.assets, "uncaptioned image", "beside the shards")
    file_types = state.listing.file_types
    files_by_directory = {
        directory: sorted({*urls, *list_sidecar_files(urls, state.sidecar_files)})
        for directory, urls in group_images_by_shard(sorted(images.data), state.listing).items()
    }
    used_urls = set[str]().union(*files_by_directory.values())
    state.supporting_files |= used_urls
    mask_urls = [url for url in used_urls - images.data if file_types[url] is FileType.IMAGE]
    state.add_exclusion_warning(mask_urls, "mask", "of captioned images")
    state.add_shards(
        lambda url: state.inspector.inspect_directory(url, files_by_directory[url]),
        files_by_directory,
    )


def has_caption_file(state: DiscoveryState, image_url: str) -> bool:
    """Return whether a text file accompanies an image."""
    urls = state.sidecar_files.get(split_extension(image_url)[0], ())
    return any(
        state.listing.file_types[url] is FileType.TEXT and not url.endswith(".cls") for url in urls
    )


def _find_unreferenced(state: DiscoveryState, images: set[str]) -> set[str]:
    """A table of paths, even an unreadable one, defines which images under its base are data."""
    base_urls = {url: get_parent_url(url) for url in state.errors if is_metadata_file(url)}
    for url, inspected in state.inspected.items():
        if inspected.referenced_images and (resolver := inspected.shard.path_resolver):
            base_urls[url] = resolver.base_url
        elif is_metadata_file(url):
            base_urls[url] = get_parent_url(url)
    all_prefixes = tuple({f"{base_url}/" for base_url in base_urls.values()})
    required_prefixes = tuple(
        {f"{base_urls[url]}/" for url in base_urls.keys() - state.optional_tables}
    )
    return {
        url
        for url in images - state.listing.explicit_files
        if url.startswith(all_prefixes)
        and (url.startswith(required_prefixes) or not has_caption_file(state, url))
    }


def _find_assets(state: DiscoveryState, root_files: list[str], loose_images: set[str]) -> set[str]:
    """A few uncaptioned images in a root that has other data are not data."""
    images = loose_images.intersection(root_files) - state.listing.explicit_files
    if not (state.inspected or state.errors):
        return set()
    captioned_directories = {
        get_parent_url(url) for url in images if split_extension(url)[0] in state.sidecar_files
    }
    uncaptioned = {url for url in images if get_parent_url(url) not in captioned_directories}
    shards = [state.inspected[url].shard for url in root_files if url in state.inspected]
    has_other_data = any(url in state.errors for url in root_files) or any(
        shard.columns.image or (shard.columns.caption and shard.row_count > 10 * len(uncaptioned))
        for shard in shards
    )
    return uncaptioned if has_other_data and len(uncaptioned) < MIN_UNCAPTIONED_IMAGES else set()
