"""Monarch's YAML, in both its shapes. Only the storage hierarchy means anything to us."""

from collections.abc import Iterator
from pathlib import Path

import yaml

from milkweed.base.sizes import parse_size
from milkweed.config.layer import Layer, Text
from milkweed.config.limits import refuse_excess
from milkweed.errors import UsageError

HIERARCHIES = [("data_plane", "hierarchical_stage", "hierarchy"), ("data_plane", "hierarchy")]
DISK_TYPES = ("file_system", "disk")
MEMORY_TYPES = ("memory_buffer", "tbb_memory_buffer", "ph_memory_buffer")
MEMORY_TIER = "/dev/shm"
ENTRY_KEYS = ("type", "subtype", "prefix", "max_storage_size")


def read_monarch(content: str, file: Path) -> Layer:
    root = _compose(content)
    keys, entries = _hierarchy(root)
    *caches, source = entries
    if _is_memory(source):
        raise _mistake(source, "the last entry must be the dataset's directory, not memory")
    texts = {
        "dataset": Text([_prefix(source)], f"the hierarchy in {file}"),
        "cache": Text([_tier(entry) for entry in caches], f"the hierarchy in {file}"),
    }
    unused = [*_keys_beside(root, keys), *(key for entry in caches for key in _tuning(entry))]
    unused += _tuning(source) + [key for key in _fields(source) if key == "max_storage_size"]
    notes = []
    if unused:
        notes.append(f"{file}: not needed, and ignored: {', '.join(dict.fromkeys(unused))}")
    if not caches:
        notes.append(f"{file}: the hierarchy has no cache, so it gives this node none")
    if any(_is_memory(entry) for entry in caches):
        notes.append(f"{file}: the memory buffer is kept in {MEMORY_TIER}")
    return Layer(texts, notes)


def _compose(content: str) -> yaml.Node | None:
    """Returns YAML's nodes, which keep their lines, repeated keys, and `010` as it is typed."""
    try:
        _check_limits(content)
        root: yaml.Node | None = yaml.compose(content, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise UsageError(f"{line}not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise UsageError(f"not valid YAML: {str(error).splitlines()[0]}") from None
    return root


def _check_limits(content: str) -> None:
    """Counts each alias as all that it stands for: ten lines of them can stand for gigabytes."""
    values = size = 0
    anchored: dict[str | None, tuple[int, int]] = {}  # the values and size below each anchor
    unclosed: list[tuple[str | None, int, int]] = []  # anchors, with the counts at their start
    for event in yaml.parse(content, yaml.SafeLoader):
        if isinstance(event, yaml.AliasEvent):
            more_values, more_size = anchored.get(event.anchor, (0, 0))
            values, size = values + more_values, size + more_size
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = 1, len(event.value)
            values, size = values + 1, size + len(event.value)
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, values, size))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, size_before = unclosed.pop()
            anchored[anchor] = values - values_before, size - size_before
        line = event.start_mark.line + 1 if event.start_mark else 1
        refuse_excess(line, depth=len(unclosed), values=values, size=size)


def _hierarchy(root: yaml.Node | None) -> tuple[tuple[str, ...], list[yaml.Node]]:
    found = [(keys, node) for keys in HIERARCHIES if (node := _descend(root, keys))]
    if not found and "control_plane" in _fields(root):
        raise UsageError("this is for Monarch's controller: give the file in its config_location")
    if not found:
        wanted = " nor ".join(".".join(keys) for keys in HIERARCHIES)
        raise UsageError(f"this is not Monarch's configuration: it has neither {wanted}")
    keys, node = found[-1]
    if len(found) > 1:
        raise _mistake(node, "there is a second hierarchy: keep one")
    if not isinstance(node, yaml.SequenceNode) or not node.value:
        raise _mistake(node, "hierarchy must list the caches, then the dataset")
    return keys, node.value


def _tier(entry: yaml.Node) -> str:
    directory = MEMORY_TIER if _is_memory(entry) else _prefix(entry)
    text = _scalar(entry, "max_storage_size")
    try:
        return f"{directory}:{parse_size(text)}"
    except UsageError as error:
        raise _mistake(_fields(entry)["max_storage_size"], f"max_storage_size: {error}") from None


def _is_memory(entry: yaml.Node) -> bool:
    kind = _scalar(entry, "type")
    if kind.lower() not in DISK_TYPES + MEMORY_TYPES:
        raise _mistake(entry, f"type {kind!r} is neither file_system nor a memory buffer")
    return kind.lower() in MEMORY_TYPES


def _prefix(entry: yaml.Node) -> str:
    prefix = _scalar(entry, "prefix")
    if "$" in prefix:
        raise _mistake(entry, f"prefix {prefix!r}: variables are not expanded in Monarch's files")
    return prefix


def _scalar(entry: yaml.Node, key: str) -> str:
    node = _fields(entry).get(key)
    if (
        not isinstance(node, yaml.ScalarNode)
        or node.tag.endswith(":null")
        or not node.value.strip()
    ):
        raise _mistake(entry, f"this entry of the hierarchy needs a {key}")
    return str(node.value).strip()


def _fields(node: yaml.Node | None) -> dict[str, yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        return {}
    fields: dict[str, yaml.Node] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _mistake(key, "a key must be a plain word")
        if key.value == "<<":
            raise _mistake(key, "Monarch does not follow merge keys (<<): write the values out")
        if str(key.value) in fields:
            raise _mistake(key, f"{key.value} is given twice")
        fields[str(key.value)] = value
    return fields


def _descend(node: yaml.Node | None, keys: tuple[str, ...]) -> yaml.Node | None:
    for key in keys:
        node = _fields(node).get(key)
    return node


def _keys_beside(node: yaml.Node | None, keys: tuple[str, ...]) -> Iterator[str]:
    for key in keys:
        yield from (other for other in _fields(node) if other != key)
        node = _fields(node)[key]


def _tuning(entry: yaml.Node) -> list[str]:
    return [key for key in _fields(entry) if key not in ENTRY_KEYS]


def _mistake(node: yaml.Node, message: str) -> UsageError:
    return UsageError(f"line {node.start_mark.line + 1}: {message}")
