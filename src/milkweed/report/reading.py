"""Opens a trace. What is cut or damaged yields its readable part and a warning."""

from contextlib import suppress
from pathlib import Path

import msgspec
import polars as pl

from milkweed.errors import UsageError
from milkweed.report import sdlprof
from milkweed.report.decoding import Decoder, refuse_newer
from milkweed.report.model import Trace, name_of
from milkweed.report.roots import root_of_each
from milkweed.tracing.format.layout import VERSION
from milkweed.tracing.format.manifest import CALLS_FILE, MANIFEST, SAMPLES_FILE, Manifest, Sample

Part = tuple[Path, Manifest]
APART = 60 * 10**9  # The nodes of one run start within this many nanoseconds of each other.
UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)


class _Versioned(msgspec.Struct):
    version: int


def read_trace(path: Path) -> Trace:
    try:
        if path.is_dir():
            found = [*path.glob(f"*/{MANIFEST}"), *path.glob(f"*/{CALLS_FILE}")]
            if folders := sorted({file.parent for file in found}):
                return _read_parts(path, folders)
            if logs := sdlprof.find_logs(path):
                return sdlprof.read_logs(path, logs)
            if (path / MANIFEST).exists():
                raise UsageError(f"{path} is one part of a trace: name the directory above it")
            raise UsageError(f"{path} holds neither a milkweed trace nor sdlprof's logs")
        return sdlprof.read_logs(path, [path])
    except OSError as error:
        raise UsageError(f"cannot read {error.filename or path}: {error.strerror}") from None


def _read_parts(directory: Path, folders: list[Path]) -> Trace:
    warnings: list[str] = []
    parts = _last_run([(folder, _manifest(folder, warnings)) for folder in folders], warnings)
    places = [_place_of_records(folder, manifest, warnings) for folder, manifest in parts]
    decoder = Decoder([place / CALLS_FILE for place in places if place])
    samples = {}
    for index, (place, (_, manifest)) in enumerate(zip(places, parts, strict=True)):
        if place:
            decoder.add(place / CALLS_FILE, index, manifest)
            if rows := _samples(place / SAMPLES_FILE, warnings):
                samples[index] = _frame(rows)
    events, paths = decoder.finish()
    manifests = [manifest for _, manifest in parts]
    trace = Trace(name_of(directory), events, paths, manifests, samples)
    trace.warnings = warnings + decoder.warnings
    _respell(trace)
    return trace


def _manifest(folder: Path, warnings: list[str]) -> Manifest:
    try:
        text = _content(folder / MANIFEST)
        refuse_newer(msgspec.json.decode(text, type=_Versioned).version, folder)
        return msgspec.json.decode(text, type=Manifest)
    except UNREADABLE:
        warnings.append(f"{folder / MANIFEST} is missing or damaged")
        return Manifest(VERSION, node=name_of(folder).rpartition("-")[0] or name_of(folder))


def _content(path: Path) -> bytes:
    """Returns a regular file's content. A pipe or a device counts as empty: it might never end."""
    return path.read_bytes() if path.is_file() else b""


def _last_run(parts: list[Part], warnings: list[str]) -> list[Part]:
    """Returns the parts of the directory's last run, which began after all earlier parts ended."""
    undated = [part for part in parts if not part[1].started]
    run: list[Part] = []
    nodes: set[str] = set()
    ended = 0
    for part in sorted((part for part in parts if part[1].started), key=lambda p: p[1].started):
        manifest = part[1]
        if manifest.started > ended and (
            manifest.node in nodes or manifest.started > ended + APART
        ):
            run, nodes = [], set()
        run.append(part)
        nodes.add(manifest.node)
        ended = max(ended, manifest.ended or manifest.started + APART)
    if earlier := len(parts) - len(run) - len(undated):
        warnings.append(
            f"this is the directory's last run; {earlier} older recordings are left out"
        )
    return run + undated


def _place_of_records(folder: Path, manifest: Manifest, warnings: list[str]) -> Path | None:
    """Returns the directory with a part's calls. That is the buffer, if `milkweed` was killed."""
    moved = (folder / CALLS_FILE).is_file()
    if manifest.ended is None and manifest.buffer:
        with suppress(OSError):
            if (Path(manifest.buffer) / CALLS_FILE).is_file():
                warnings.append(f"{folder.name} has not ended: read from {manifest.buffer}")
                return Path(manifest.buffer)
        if not moved:
            where = f"{manifest.host}:{manifest.buffer}"
            warnings.append(f"{folder.name} has not ended: copy {where}/* into {folder}")
    elif not moved:
        warnings.append(f"{folder / CALLS_FILE} is missing")
    return folder if moved else None


def _samples(path: Path, warnings: list[str]) -> list[Sample]:
    lines = _content(path).splitlines()
    decoder, samples = msgspec.json.Decoder(Sample), []
    for line in lines:
        with suppress(*UNREADABLE):
            samples.append(decoder.decode(line))
    if len(samples) < len(lines):
        warnings.append(f"{path} is damaged: {len(lines) - len(samples):,} samples are lost")
    return samples


def _frame(samples: list[Sample]) -> pl.DataFrame:
    schema = dict.fromkeys(Sample.__struct_fields__, pl.Float64()) | {
        "time": pl.Int64(),
        "gpu_busy": pl.List(pl.Float64),
        "gpu_memory": pl.List(pl.Int64),
    }
    columns = {name: [getattr(sample, name) for sample in samples] for name in schema}
    return pl.DataFrame(columns, schema, strict=False)


def _respell(trace: Trace) -> None:
    """Gives a file one name, where the job reached its dataset both through a link and not."""
    links = {root.resolved: root.given for part in trace.parts for root in part.datasets}
    links = {resolved: given for resolved, given in links.items() if resolved != given}
    if not links:
        return
    rooted = pl.DataFrame([trace.paths, root_of_each(trace.paths, links)])
    given = pl.col("root").replace_strict(links, default=None, return_dtype=pl.String)
    respelled = given + pl.col("path").str.strip_prefix(pl.col("root"))
    paths = rooted.select(path=pl.coalesce(respelled, "path")).to_series()
    if not paths.equals(trace.paths):
        numbers = (paths.rank("dense") - 1).cast(pl.UInt32)
        trace.events = trace.events.with_columns(file=numbers.gather(trace.events["file"]))
        trace.paths = paths.unique().sort()
