"""Whether traffic between nodes must be encrypted: it is never less protected than at the source."""

from collections.abc import Sequence
from pathlib import Path

from milkweed.abi.settings import Dataset, Endpoint
from milkweed.base.files import matching_files
from milkweed.base.mounts import Mount
from milkweed.config.host import protected_place


def reason_to_encrypt(
    datasets: Sequence[Dataset], pool: Path | Endpoint | None, mounts: Sequence[Mount]
) -> str | None:
    if isinstance(pool, Endpoint):
        return "the pool is at tcp://"
    for dataset in datasets:
        if dataset.url and not dataset.url.startswith("/"):
            return f"{dataset.url} is a bucket"
        for path in _places_of(dataset):
            if place := protected_place(path, mounts):
                return f"{place} is encrypted"
    return None


def _places_of(dataset: Dataset) -> list[Path]:
    """Returns the paths to judge a dataset by. One archive stands for the others in its directory."""
    if not dataset.url:
        return [dataset.path]
    return list({path.parent: path for path in map(Path, matching_files(dataset.url))}.values())
