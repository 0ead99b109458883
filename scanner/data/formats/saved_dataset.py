"""A directory from Hugging Face's `save_to_disk`, which may also hold files of earlier saves."""

from scanner.data.errors import ShardError
from scanner.data.formats.arrow_ipc import inspect_arrow
from scanner.data.listing import FileListing
from scanner.data.table import TableOpener
from scanner.storage.location import Location


def list_data_files(root: Location, _listing: FileListing) -> dict[str, TableOpener]:
    """Return the data files that the state of the data set at `root` lists, by URL."""
    state = (root / "state.json").read_json()
    if state.get("_indices_data_files"):
        raise ShardError("it selects its rows by an indices file: load it, and save it again")
    return {(root / file["filename"]).url: inspect_arrow for file in state["_data_files"]}
