"""Reads the format of calls.bin from the header file that the tracer is compiled with."""

import ctypes
import re
from pathlib import Path

_SOURCE = re.sub(r"/\*.*?\*/", "", Path(__file__).with_suffix(".h").read_text(), flags=re.DOTALL)


def _define(name: str) -> int:
    return int(re.findall(rf"#define {name} (\w+)", _SOURCE)[0], 0)


def _body(declaration: str) -> str:
    return str(re.findall(rf"{declaration} {{(.*?)}}", _SOURCE, re.DOTALL)[0])


def _enum(name: str) -> dict[str, int]:
    members = re.findall(rf"{name.upper()}_(\w+) = (\d+)", _body(f"enum {name}"))
    return {member.lower(): int(value) for member, value in members}


def _fields(name: str) -> list[tuple[str, type]]:
    fields = re.findall(r"(\w+)_t (\w+);", _body(f"struct {name}"))
    return [(field, getattr(ctypes, f"c_{kind}")) for kind, field in fields]


class Header(ctypes.Structure):
    _fields_ = _fields("header")


class Record(ctypes.Structure):
    _fields_ = _fields("record")


MAGIC = _define("TRACE_MAGIC")
VERSION = _define("TRACE_VERSION")
BLOCK_BYTES = _define("BLOCK_BYTES")
SLOT_BYTES = _define("SLOT_BYTES")
NO_RANK = _define("NO_RANK")
PROTECTION_SHIFT = _define("PROTECTION_SHIFT")
TAG_NAME = _define("TAG_NAME")
TAG_NAME_GOES_ON = _define("TAG_NAME_GOES_ON")
CALLS = _enum("call")
CALL_NAMES = {code: name for name, code in CALLS.items()}
ORIGINS = _enum("origin")


def codes(*calls: str) -> list[int]:
    return [CALLS[call] for call in calls]


OPENS = codes("open", "fopen", "opendir")
READS = codes("read", "pread", "fread", "sendfile")
WRITES = codes("write", "pwrite", "fwrite")
STATS = codes("stat", "fstat")
