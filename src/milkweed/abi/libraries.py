"""Where the build put the compiled parts, and what it takes to preload them."""

import errno
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from milkweed.base.files import publish
from milkweed.errors import MilkweedError

_SEPARATOR = re.compile("[ :]")
# AddressSanitizer refuses to start behind a preloaded library. The shim gives it this option as a
# default too, but a program's own defaults take the place of those.
ASAN_OPTION = "verify_asan_link_order=0"


def library(name: str) -> Path:
    path = Path(__file__).parents[1] / "_lib" / f"libmilkweed-{name}.so"
    if not path.exists():
        raise MilkweedError(f"{path} is missing: reinstall milkweed, or run `make` in its checkout")
    return path


def preloads_for(virtual_datasets: bool) -> list[str]:
    return ["virtual", "shim"] if virtual_datasets else ["shim"]


def preloaded(environment: Mapping[str, str]) -> list[str]:
    return [entry for entry in _SEPARATOR.split(environment.get("LD_PRELOAD", "")) if entry]


def preloadable(path: Path, place_for_a_link: Path) -> Path:
    """Returns the path, or a link if it has a separator that LD_PRELOAD cannot quote."""
    if not _SEPARATOR.search(str(path)):
        return path
    link = place_for_a_link / path.name
    if _SEPARATOR.search(str(link)):
        raise OSError(errno.EINVAL, "LD_PRELOAD cannot hold a space or a colon", str(link))
    with suppress(FileExistsError):
        link.symlink_to(path)
    return link


def record_mounts(session: Path) -> None:
    """Saves the agent's table of mounts, which each shim compares with its own (shim/mounts.c)."""
    with suppress(OSError):
        if not (session / "mounts").exists():
            publish(session / "mounts", Path("/proc/self/mountinfo").read_bytes())
