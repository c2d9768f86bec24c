"""Reads the command that milkweed wraps, and the shell script that it runs. Nothing is executed."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile

UNKNOWN = "\0"  # stands for what only running the script would tell; no word can hold it
REMOTE_STARTERS = (
    *("srun", "mpirun", "mpiexec", "orterun", "prterun", "horovodrun"),
    *("pbsdsh", "aprun", "blaunch", "jsrun"),
)
SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
SHELL_SETTINGS = ("errexit", "nounset", "pipefail", "xtrace")  # they follow a shell's -o
# Those that a script's name often follows. Any option that another follows is a switch too.
SWITCHES = ("standalone", "m", "module", "no_python", "run_path", "virtual_local_rank", "use_env")
MOST_SCRIPT_BYTES = 1 << 16
MOST_NESTING = 8

_VALUE = r"""((?:"[^"\n]*"|'[^'\n]*'|[^\s"';&|)])*)"""
_OPTION = re.compile(rf"(?<![\w-])--([a-z][\w-]*)(?:=|[ \t]+(?!-))?{_VALUE}")
_ASSIGNMENT = re.compile(rf"(?<![\w-])(\w+)={_VALUE}")
_REFERENCE = re.compile(r"\$(?:(\d|\w+)|\{(\w+)(?::?-([^{}]*))?\})")


def remote_starter(command: Sequence[str]) -> str | None:
    """Returns the name of the program, if it runs the rest of the command on other nodes."""
    program = os.path.basename(command[0]) if command else ""
    if program == "flux" and list(command[1:2]) in (["run"], ["submit"]):
        return f"flux {command[1]}"
    return program if program.partition(".")[0] in REMOTE_STARTERS else None


def calls(command: Sequence[str], spellings: Sequence[str]) -> Iterator[Sequence[str]]:
    """Returns what follows each mention of a program that would run on this node."""
    for index in _local_places(command):
        if command[index].endswith(".py"):
            return  # the rest is that script's business, as in `--strategy deepspeed`
        for first, *rest in map(str.split, spellings):
            end = index + 1 + len(rest)
            if os.path.basename(command[index]) == first and list(command[index + 1 : end]) == rest:
                yield command[end:]


def leading_options(words: Sequence[str], known: Sequence[str]) -> dict[str, str]:
    """Returns the options that come before the script's name."""
    options, rest = {}, list(words)
    while rest and rest[0].startswith("-"):
        flag, equals, value = rest.pop(0).lstrip("-").partition("=")
        name = _option_meant(flag, known)
        has_value = bool(rest) and not (rest[0].startswith("-") or rest[0].endswith(".py"))
        if has_value and not equals and name not in SWITCHES:
            value = rest.pop(0)
        options[name] = value
    return options


def _option_meant(flag: str, known: Sequence[str]) -> str:
    """Returns the full name. argparse takes any unambiguous beginning, such as `--nnode`."""
    name = flag.replace("-", "_")
    meant = [each for each in known if len(name) > 1 and each.startswith(name)]
    return meant[0] if len(meant) == 1 else name


class Script:
    """A shell script. A variable or an option has a value if all its mentions agree, in any branch."""

    def __init__(self, text: str, arguments: Sequence[str]) -> None:
        self._text = re.sub(r"(?m)(^|[ \t])#.*", "", text).replace("\\\n", " ")
        self._lines = [
            re.split(r"""[\s"'`()=]+""", line) for line in re.split("[\n;&|]", self._text)
        ]
        self._words = [word for line in self._lines for word in line]
        self._passed_on = shlex.join(arguments[1:]) if re.search(r"\$\{?[@*]", self._text) else ""
        self._given: Mapping[str, str] = {
            **os.environ,
            **{str(place): word for place, word in enumerate(arguments)},
        }
        self._assigned: dict[str, set[str]] = {}
        for name, value in _ASSIGNMENT.findall(self._text):
            self._assigned.setdefault(name, set()).add(value)
        for name in re.findall(r"\bfor\s+(\w+)\s+in\b", self._text):
            self._assigned[name] = {UNKNOWN}
        self._values: dict[str, str | None] = {}

    def calls(self, spellings: Sequence[str]) -> bool:
        is_local = len(_local_places(self._words)) == len(self._words)
        return is_local and any(True for line in self._lines for _ in calls(line, spellings))

    def options(self, known: Sequence[str]) -> dict[str, str]:
        options: dict[str, str] = {}
        for flag, text in _OPTION.findall(f"{self._text}\n{self._passed_on}"):
            name, value = _option_meant(flag, known), self._expand(text)
            options[name] = value if options.get(name, value) == value else UNKNOWN
        return options

    def _expand(self, text: str, within: tuple[str, ...] = ()) -> str:
        def substitute(reference: re.Match[str]) -> str:
            value, fallback = self._value(reference[1] or reference[2], within), reference[3]
            return value or (UNKNOWN if fallback is None else self._expand(fallback, within))

        value = _REFERENCE.sub(substitute, text)
        is_plain = len(value) < 4096 and not re.search(r"[$`(]", value)
        return re.sub("[\"']", "", value) if is_plain else UNKNOWN

    def _value(self, name: str, within: tuple[str, ...]) -> str | None:
        if len(within) > MOST_NESTING or (name.isdecimal() and "shift" in self._words):
            return UNKNOWN
        given = self._given.get(name)
        if name not in self._assigned or name in within:  # as in PORT=${PORT:-29500}
            return given
        if name not in self._values:
            values = {self._expand(text, (*within, name)) for text in self._assigned[name]}
            # An assignment may be for when the variable is not set, so that counts as a mention.
            values |= {given} if given else set()
            self._values[name] = values.pop() if len(values) == 1 else UNKNOWN
        return self._values[name]


def script_in(command: Sequence[str]) -> Script | None:
    """Returns the command's shell script. No other argument is opened, as it may be data."""
    shell_options: list[str] | None = None
    for index in _local_places(command):
        word, program = command[index], os.path.basename(command[index])
        if shell_options is not None and (word.startswith("-") or word in SHELL_SETTINGS):
            shell_options.append(word)
        elif shell_options is not None:
            if any(re.fullmatch(r"-\w*c\w*", option) for option in shell_options):
                return Script(word, command[index + 1 :])
            return _read(command[index:], needs_shebang=False)
        elif program in SHELLS:
            shell_options = []
        elif word.endswith(".sh"):
            return _read(command[index:], needs_shebang=False)
    is_path = bool(command) and "/" in command[0] and "python" not in os.path.basename(command[0])
    return _read(command, needs_shebang=True) if is_path else None


def _read(command: Sequence[str], needs_shebang: bool) -> Script | None:
    try:
        if not os.path.isfile(command[0]) or os.path.getsize(command[0]) > MOST_SCRIPT_BYTES:
            return None
        with open(command[0], errors="replace") as file:
            text = file.read()
    except OSError:
        return None
    is_shell = re.match(rf"#!.*[/ ]({'|'.join(SHELLS)})\s", text)
    return Script(text, command) if is_shell or not needs_shebang else None


def _local_places(words: Sequence[str]) -> list[int]:
    def is_local(index: int) -> bool:
        is_login = os.path.basename(words[index]) in ("ssh", "pdsh")
        return not is_login and not remote_starter(words[index : index + 2])

    return list(takewhile(is_local, range(len(words))))
