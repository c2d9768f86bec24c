"""The options, defined once for the command line, the variables and configuration files."""

import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from milkweed.abi.settings import Endpoint
from milkweed.base.sizes import parse_size
from milkweed.errors import UsageError

LONGEST_WAIT = 20 * 86400.0  # poll() counts milliseconds in 31 bits


class Amount(NamedTuple):
    """A number of bytes, plus a share of whatever room there is."""

    fixed: int = 0
    share: float = 0.0

    def of(self, room: Callable[[], int]) -> int:
        return self.fixed + (int(self.share * room()) if self.share else 0)


class WantedTier(NamedTuple):
    path: Path
    size: Amount | None


def parse_amount(text: str) -> Amount:
    if not text.endswith("%"):
        return Amount(fixed=parse_size(text))
    percent = _number(text[:-1])
    if not 0 <= percent <= 100:
        raise UsageError(f"{text!r} is not a share between 0% and 100%")
    return Amount(share=percent / 100)


def parse_path(text: str) -> Path:
    if not text or "\0" in text:
        raise UsageError(f"{text!r} is not a path")
    path = Path(os.path.expanduser(text))
    if not path.is_absolute():
        path = _working_directory() / path
    # After a link, `..` does not undo the name before it.
    return Path(os.path.realpath(path)) if ".." in path.parts else path


def parse_tier(text: str) -> WantedTier:
    if re.fullmatch(r"[\d.]+ ?([KMGT]i?B?|%)", text, re.IGNORECASE):
        raise UsageError(f"{text} is only a size: name the directory too, as in DIR:{text}")
    directory, colon, size = text.rpartition(":")
    if not colon or "/" in size:
        return WantedTier(parse_path(text), None)
    return WantedTier(parse_path(directory), parse_amount(size.strip()))


def parse_output_file(text: str) -> Path:
    path = parse_path(text.replace("{host}", os.uname().nodename))
    if os.path.isdir(path):
        raise UsageError(f"{path} is a directory, not a file")
    if not os.path.isdir(path.parent):
        raise UsageError(f"there is no directory {path.parent}")
    return path


def parse_directory(text: str) -> Path:
    path = parse_path(text)
    if os.path.exists(path) and not os.path.isdir(path):
        raise UsageError(f"{path} is not a directory")
    return path


def parse_pool(text: str) -> Path | Endpoint:
    if not re.match(r"\s*\w+://", text):
        return parse_directory(text)
    from urllib.parse import urlsplit

    with suppress(ValueError):
        url = urlsplit(text.strip())
        is_plain = not (url.path.strip("/") or url.query or url.fragment or "@" in url.netloc)
        if url.scheme == "tcp" and url.hostname and url.port and is_plain:
            return Endpoint(url.hostname.encode("idna").decode(), url.port)
    raise UsageError(f"{text!r} is neither a directory nor tcp://HOST:PORT")


def parse_count(text: str) -> int:
    if not re.fullmatch(r"\d{1,9}", text.strip()) or int(text) < 1:
        raise UsageError(f"{text!r} is not a whole number above 0, of up to nine digits")
    return int(text)


def parse_seconds(text: str) -> float:
    seconds = _number(text)
    if not 0 <= seconds < math.inf:
        raise UsageError(f"{text!r} is not a number of seconds")
    return min(seconds, LONGEST_WAIT)


def parse_age(text: str) -> float:
    """Returns seconds."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?) *(s|min|h|d|days?|w)", text.strip().lower())
    if not found:
        raise UsageError(f"{text!r} is not an age: write it like 7d, 12h or 30min")
    return float(found[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}[found[2][0]]


def split_ports(text: str) -> tuple[str, range | None]:
    """Splits ADDRESS:PORT-PORT. An address in brackets may have colons of its own."""
    found = re.fullmatch(r"\s*(?:\[(.*)\]|([^:]*)):(\d{1,9})(?: *- *(\d{1,9}))?\s*", text)
    if not found or (found[2] and not found[4] and os.path.exists(f"/sys/class/net/{found[2]}")):
        return text, None  # an interface's alias is spelled like one port
    first, last = int(found[3]), int(found[4] or found[3])
    if not 0 < first <= last <= 0xFFFF:
        raise UsageError(f"{text!r} does not end in a range of ports, as in eth0:24100-24199")
    return found[1] or found[2], range(first, last + 1)


def parse_switch(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise UsageError(f"{text!r} is neither true nor false")
    return word in ("1", "true", "yes", "on")


def parse_text(text: str) -> str:
    if not text.strip():
        raise UsageError("the value is empty")
    return text


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _working_directory() -> Path:
    """Returns the working directory as the shell names it, links and all, as programs will."""
    try:
        spelled = os.environ.get("PWD", "")
        if os.path.isabs(spelled) and os.path.exists(spelled) and os.path.samefile(spelled, "."):
            return Path(spelled)
        return Path.cwd()
    except OSError as error:
        raise UsageError(f"cannot find the working directory: {error.strerror}") from error


class Option(NamedTuple):
    name: str
    metavar: str | None  # a switch has none
    parse: Callable[[str], object]
    help: str
    repeats: bool = False
    variable_prefix: str = "MILKWEED_"

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return self.variable_prefix + self.name.upper()


_ALL = [
    Option(
        "cache",
        "DIR[:SIZE]",
        parse_tier,
        "A node-local directory for copies; repeat it, fastest first. SIZE as in 110G, 64M, "
        "1.5TiB or 80%. Default: the node's local disks, or else a quarter of the job's memory.",
        repeats=True,
    ),
    Option(
        "memory",
        "SIZE",
        parse_amount,
        "The most RAM, per node, for copies that have no room on disk. Default: a sixteenth of "
        "the job's limit, up to 4G.",
    ),
    Option(
        "pool",
        "DIR",
        parse_pool,
        "Where the nodes meet: a directory that all of them see; or tcp://HOST:PORT, on one of them, "
        "which needs MILKWEED_SECRET. Default: under your home.",
    ),
    Option(
        "share",
        "NAME",
        parse_text,
        "Pool with your other jobs of this name. Default: the elements of a Slurm or PBS array do.",
    ),
    Option(
        "nodes",
        "N",
        parse_count,
        "How many nodes to expect; more or fewer may come. Default: what the launcher says.",
    ),
    Option(
        "join_timeout",
        "SECS",
        parse_seconds,
        "How long `stage` and `bench` wait for the expected nodes. Default: 60.",
    ),
    Option(
        "linger",
        "SECS",
        parse_seconds,
        "A finished node serves on until its job ends, or has not asked it for this long. It then has "
        "as long to hand its copies to other jobs. Default: 30.",
    ),
    Option(
        "listen",
        "ADDRESS[:PORT-PORT]",
        parse_text,
        "An address, interface or host name for peer traffic, and the ports that it may use. "
        "Default: the fastest interface, and any port.",
    ),
    Option(
        "encrypt",
        None,
        parse_switch,
        "Encrypt all traffic between nodes. It always is with a bucket, an encrypted mount, or a pool "
        "at tcp://.",
    ),
    Option("include", "GLOB", parse_text, "Cache only what matches; repeatable.", repeats=True),
    Option("exclude", "GLOB", parse_text, "Leave out what matches; repeatable.", repeats=True),
    Option(
        "stats",
        "FILE",
        parse_output_file,
        "Write the counters as JSON. {host} stands for the node's name, to give each a file.",
    ),
    Option("log", "FILE", parse_output_file, "Record the agent's events. {host} works here too."),
    Option("trace", "DIR", parse_directory, "Record the job's I/O, for `milkweed report`."),
    Option("config", "FILE", parse_path, "Take defaults from a TOML file, or Monarch's YAML."),
    Option(
        "immutable", None, parse_switch, "The data does not change: keep its listing between jobs."
    ),
    Option("quiet", None, parse_switch, "Print no summary at the end."),
    Option("strict", None, parse_switch, "Fail where milkweed would warn and run uncached."),
    Option("dry_run", None, parse_switch, "Print each choice and its origin, and run nothing."),
]
OPTIONS = {option.name: option for option in _ALL}
