from pathlib import Path

import pytest

from milkweed.abi.settings import Dataset, Tier
from milkweed.config.resolution import resolve
from milkweed.errors import UsageError

FILES = Path(__file__).parent / "files"
FLAT = (FILES / "flat.yaml").read_text()
INTENT = (Dataset(Path("/usr/share")),), (Tier(Path("/nvme/copies"), 110 << 30),)


def read(text, encoding="utf-8", name="monarch.yaml"):
    Path(name).write_bytes(text.encode(encoding))
    return resolve({"config": name}, [])


def intent(resolution):
    return resolution.settings.datasets, resolution.settings.tiers


@pytest.mark.parametrize(
    ("name", "ignored"),
    [
        ("nested.yaml", "workspace, handlers, shared_tpool_size, block_size"),
        ("flat.yaml", "home_dir, debug, type, tpool_size"),
    ],
)
def test_either_shape_gives_the_dataset_and_tiers_and_one_note(export, name, ignored):
    export(MONARCH_CONFIGS_PATH=FILES / name)
    resolution = resolve({}, [])
    assert intent(resolution) == INTENT
    [note] = resolution.notes
    assert note.endswith(f"ignored: {ignored}")


def test_only_the_first_node_prints_the_note(export):
    export(MONARCH_CONFIGS_PATH=FILES / "flat.yaml", WRKS_ADDRS="127.0.0.1,127.0.0.2", TASK_ID=1)
    assert resolve({}, []).notes == []


def test_the_command_line_wins(data):
    resolution = resolve({"config": str(FILES / "flat.yaml"), "cache": ["/c:1K"]}, [str(data)])
    assert intent(resolution) == ((Dataset(data),), (Tier(Path("/c"), 1024),))


@pytest.mark.parametrize(
    ("text", "encoding", "name"),
    [
        (FLAT.replace("\n", "\r\n"), "utf-8-sig", "a.yaml"),
        (FLAT.replace(": ", ":\xa0").replace("  ", "\xa0 "), "utf-8", "a.yaml"),
        (FLAT, "utf-16", "a.YML"),
        (FLAT.replace('"', ""), "utf-8", "no-suffix"),
        (FLAT.replace('"118111600640"', "110 GB  # one SSD"), "utf-8", "a.yaml"),
        (FLAT.replace('"118111600640"', "0118111600640"), "utf-8", "a.yaml"),
    ],
)
def test_files_as_people_save_them(text, encoding, name):
    assert intent(read(text, encoding, name)) == INTENT


def test_a_memory_tier_is_kept_in_shared_memory():
    resolution = read(FLAT.replace("file_system", "tbb_memory_buffer", 1))
    [tier] = resolution.settings.tiers
    assert (tier.path, tier.in_memory) == (Path("/dev/shm"), True)
    assert "/dev/shm" in resolution.notes[-1]


def test_a_lone_entry_means_no_tier():
    resolution = read("data_plane: {hierarchy: [{type: file_system, prefix: /usr/share}]}")
    assert intent(resolution) == (INTENT[0], ())
    assert "has no cache" in resolution.notes[0]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("max_storage_size", "max_size", "line 4: .* needs a max_storage_size"),
        ("118111600640", "1,5 GB", "line 5: max_storage_size: '1,5 GB'"),
        ('"/nvme/copies"', "~", "line 4: .* needs a prefix"),
        ("/nvme/copies", "$TMPDIR/x", "variables are not expanded"),
        ("file_system", "tape", "line 4: type 'tape'"),
        ("tpool_size", "prefix", "line 7: prefix is given twice"),
        ("/usr/share", "/no/such", "monarch.yaml: dataset /no/such"),
        ("hierarchy", "tiers", "not Monarch's configuration"),
        ("data_plane", "control_plane", "controller"),
        ("  type:", "\ttype:", "line 2: not valid YAML"),
    ],
)
def test_a_mistake_is_named(old, new, cause):
    with pytest.raises(UsageError, match=cause):
        read(FLAT.replace(old, new, 1))
