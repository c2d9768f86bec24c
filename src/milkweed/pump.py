"""The functions of pump/, the agent's C library. Each is described where it is defined."""

import ctypes as c
import os
from typing import Any

from milkweed.errors import TransferError
from milkweed.layout import (
    Incoming,
    Record,
    Reply,
    Request,
    Session,
    Shelving,
    Status,
    Store,
    View,
    Work,
)
from milkweed.libraries import library

_PATH = os.fspath(library("pump"))
# Giving up the GIL costs more than a quick function does.
_blocking, _quick = c.CDLL(_PATH, use_errno=True), c.PyDLL(_PATH)


def _bind(source: c.CDLL, name: str, result: Any, *arguments: Any) -> Any:
    function = getattr(source, name)
    function.restype, function.argtypes = result, arguments
    return function


_int, _u32, _u64, _size = c.c_int, c.c_uint32, c.c_uint64, c.c_size_t
_text, _memory = c.c_char_p, c.c_void_p
_view, _reply, _request = c.POINTER(View), c.POINTER(Reply), c.POINTER(Request)
_store, _shelf, _i64 = c.POINTER(Store), c.POINTER(Shelving), c.c_int64
_exchange, _out = c.POINTER(Incoming), c.POINTER(c.c_uint64)

checksum_of = _bind(_blocking, "checksum_of", _u64, _memory, _size)

list_some = _bind(_blocking, "list_some", c.c_long, _int, _size, _memory, _memory, _memory, _out)
stat_entries = _bind(_blocking, "stat_entries", None, _int, _text, _memory, _memory, _size)

hash_entries = _bind(_blocking, "hash_entries", None, _memory, _size, _memory)
fill_slots = _bind(_blocking, "fill_slots", None, _view)
sort_by_name = _bind(_blocking, "sort_by_name", None, _memory, _memory, _memory, _size)
view_catalog = _bind(_quick, "view_catalog", None, _view, _memory)
view_tables = _bind(_quick, "view_tables", None, _view, _memory)
add_to_counter = _bind(_quick, "add_to_counter", None, c.POINTER(Session), _int, _u64)
size_of_piece = _bind(_quick, "size_of_piece", _u64, _view, _u32)
part_of_piece = _bind(_quick, "part_of_piece", _u32, _view, _u32)
add_marks = _bind(_quick, "add_marks", None, _view, _u32, c.c_uint8)
path_of_entry = _bind(_quick, "path_of_entry", _text, _view, _u32, _text)
child_named = _bind(_quick, "child_named", _u32, _view, _u32, _text)
name_of_copy = _bind(_quick, "name_of_copy", _text, _view, _u32, _text)
make_record = _bind(_quick, "make_record", None, _view, _u32, _u64, c.POINTER(Record))
match_records = _bind(_blocking, "match_records", None, _view, _memory, _size, _memory)

copy_range = _bind(_blocking, "copy_range", _int, _int, _u64, _u64, _int, _u64, _out)
copy_source_range = _bind(_blocking, "copy_source_range", _int, _int, _u64, _u64, _int, _u64)
check_source = _bind(_blocking, "check_source", _int, _view, _u32, _int)
open_source = _bind(_blocking, "open_source", _int, _view, _u32)
copy_from_source = _bind(_blocking, "copy_from_source", _int, _view, _u32, _int, _u64, _out)
seal_copy = _bind(_blocking, "seal_copy", _int, _view, _u32, _int)
create_transit = _bind(_blocking, "create_transit", _int)
give_huge_pages = _bind(_blocking, "give_huge_pages", None, _int, _u64)
reopen = _bind(_blocking, "reopen", _int, _int)
finish_transit = _bind(_blocking, "finish_transit", _int, _view, _u32, _int)

try_lock_piece = _bind(_quick, "try_lock_piece", c.c_bool, _store, _u32)
lock_piece = _bind(_blocking, "lock_piece", None, _store, _u32)
unlock_piece = _bind(_quick, "unlock_piece", None, _store, _u32)
cost_of_copy = _bind(_quick, "cost_of_copy", _i64, _view, _u32)
take_room = _bind(_quick, "take_room", c.c_bool, _shelf, _i64, _i64)
return_room = _bind(_quick, "return_room", None, _shelf, _i64)
begin_draft = _bind(_blocking, "begin_draft", _int, _store, _u32, _int)
discard_draft = _bind(_blocking, "discard_draft", None, _store, _u32, _int, _int)
publish_draft = _bind(_blocking, "publish_draft", _int, _store, _u32, _int, _int, _u64)
record_copy = _bind(_blocking, "record_copy", None, _store, _u32, _u64, c.c_uint8)
mark_verified = _bind(_quick, "mark_verified", c.c_bool, _store, _u32)
delete_copy = _bind(_blocking, "delete_copy", c.c_bool, _store, _u32)
open_any_copy = _bind(_blocking, "open_any_copy", _int, _view, _u32)
fill_pinned = _bind(_blocking, "fill_pinned", _u32, _store, _u32, _u32, c.POINTER(Work))

limit_idle_connections = _bind(_quick, "limit_idle_connections", None, c.c_long)
take_connection = _bind(_quick, "take_connection", _int, _u32)
keep_connection = _bind(_quick, "keep_connection", None, _u32, _int)
receive_fully = _bind(_blocking, "receive_fully", _int, _int, _memory, _size)
call = _bind(_blocking, "call", _int, _int, _request, _text, _reply)
fetch = _bind(_blocking, "fetch", _int, _view, _int, _request, _int, _u64, _reply)

start_serving = _bind(_blocking, "start_serving", c.c_bool, _int)
serve_from = _bind(_quick, "serve_from", None, _view)
start_relaying = _bind(_quick, "start_relaying", None, _store, _int)
admit_peer = _bind(_quick, "admit_peer", None, _int)
await_shortage = _bind(_blocking, "await_shortage", None)
new_exchange = _bind(_quick, "new_exchange", _exchange)
reassure_askers = _bind(_blocking, "reassure_askers", None)
reply_with_bytes = _bind(_blocking, "reply_with_bytes", None, _exchange, _reply, _text)
reply_with_descriptor = _bind(_blocking, "reply_with_descriptor", None, _exchange, _reply, _int)
reply_with_content = _bind(_blocking, "reply_with_content", None, _exchange, _reply, _int)
finish_request = _bind(_blocking, "finish_request", None, _exchange)
next_request = _bind(_blocking, "next_request", None, _exchange)


def last_error() -> OSError:
    number = c.get_errno()
    return OSError(number, os.strerror(number))


def checked(result: int) -> int:
    """For the functions that return -1 and set errno."""
    if result < 0:
        raise last_error()
    return result


def raise_for(status: int) -> None:
    """For the functions that return a Status."""
    if status == Status.UNWRITABLE:
        raise last_error()
    if status != Status.OK:
        raise TransferError(status)


def checksum_of_file(descriptor: int, size: int, offset: int = 0) -> int:
    checksum = c.c_uint64()
    raise_for(copy_range(descriptor, offset, size, -1, 0, checksum))
    return checksum.value


def as_bytes(table: Any) -> Any:
    """A pointer into a writable buffer, which it keeps alive."""
    return c.cast((c.c_uint8 * len(table)).from_buffer(table), c.POINTER(c.c_uint8))
