"""Disks, memory, pool and address, on nodes that are described by made-up kernel tables."""

from pathlib import Path

import pytest

from milkweed.base import memory_limits
from milkweed.config.host import disks, network, scratch
from milkweed.config.host.network import Interface

MIB, GIB = 1 << 20, 1 << 30


@pytest.fixture
def mount(monkeypatch, tmp_path):
    """Starts from a node that has only a root in memory."""
    table = tmp_path / "mountinfo"
    table.write_text("1 0 0:1 / / rw - tmpfs root rw\n")
    (tmp_path / "block").mkdir()
    monkeypatch.setattr("milkweed.base.mounts.MOUNT_TABLE", table)
    monkeypatch.setattr(disks, "BLOCK_DEVICES", tmp_path / "block")
    monkeypatch.setattr(scratch, "SYSTEM_DIRECTORIES", set())

    def mount(name, kind, *devices, rotational=0):
        point = tmp_path / name
        point.mkdir(parents=True, exist_ok=True)
        number = f"8:{len(table.read_text().splitlines())}"
        escaped = str(point).replace(" ", r"\040")
        with table.open("a") as file:
            file.write(f"2 1 {number} / {escaped} rw shared:1 - {kind} source rw\n")
        link = tmp_path / "block" / number
        for device in (tmp_path / "devices" / device for device in devices):
            (device / "queue").mkdir(parents=True)
            (device / "queue" / "rotational").write_text(f"{rotational}\n")
            link.symlink_to(device)
            (device / "slaves").mkdir()
            link = device / "slaves" / "member"
        return point

    return mount


def tier_paths(resolution):
    return [tier.path for tier in resolution.settings.tiers]


def test_tiers_are_local_disks_fastest_first(resolved, mount, export):
    spinning = mount("a", "xfs", "sda", rotational=1)
    solid = mount("b disk", "ext4", "sdb")
    raid = mount("c", "xfs", "md0", "nvme0n1")
    mount("d", "ext4", "rbd0")
    mount("e", "ext4", "dm-0", "host3/session1/sdc")
    export(TMPDIR=mount("f", "tmpfs"), LOCAL_SCRATCH=mount("g", "lustre"))
    assert tier_paths(resolved()) == [raid, solid, spinning]


@pytest.mark.parametrize("variable", ["SLURM_TMPDIR", "PBS_JOBFS", "__LSF_JOB_TMPDIR__"])
def test_a_disk_gives_one_tier_in_the_place_that_the_site_names(resolved, mount, export, variable):
    (place := mount("disk", "xfs", "nvme0n1") / "ours").mkdir()
    export(**{variable: place})
    assert tier_paths(resolved()) == [place]


@pytest.mark.parametrize(
    ("variable", "name"),
    [("SLURM_JOB_ID", "7"), ("SLURM_JOB_ID", "ada/job_7"), ("LSB_JOBID", "job.7")],
)
def test_a_directory_that_is_named_after_the_job_is_found(resolved, mount, export, variable, name):
    disk = mount("lscratch", "xfs", "nvme0n1")
    for directory in (name.replace("7", "6"), name):
        (disk / directory).mkdir(parents=True)
    export(USER="ada", **{variable: 7})
    assert tier_paths(resolved()) == [disk / name]


def test_below_a_system_directory_only_a_disk_named_for_data_counts(
    resolved, mount, monkeypatch, tmp_path
):
    monkeypatch.setattr(scratch, "SYSTEM_DIRECTORIES", {tmp_path.parts[1]})
    mount("var/lib/docker", "xfs", "nvme0n1")
    mount("opt/software", "ext4", "nvme1n1")
    instance_store = mount("opt/dlami/nvme", "ext4", "dm-0", "nvme2n1")
    assert tier_paths(resolved()) == [instance_store]


def test_the_systems_disk_is_the_last_resort(resolved, mount, export, tmp_path):
    mount("/", "ext4", "nvme0n1")
    export(TMPDIR=tmp_path / "home")
    assert tier_paths(resolved()) == [tmp_path / "home"]
    other = mount("other", "xfs", "sda")
    assert tier_paths(resolved()) == [other]


def test_a_node_without_a_disk_takes_a_quarter_of_the_jobs_memory(resolved, mount, export):
    mount("data", "xfs", "sda")  # the dataset itself
    export(SLURM_MEM_PER_NODE=160)
    resolution = resolved(strict=True)
    [tier] = resolution.settings.tiers
    assert (tier.size, tier.in_memory, tier.is_temporary) == (40 * MIB, True, True)
    assert "25% of the job's 160 MiB" in resolution.origins["tiers"]


def test_tiers_in_memory_and_the_window_get_half_of_the_jobs_limit(resolved, mount, export):
    disk = mount("disk", "xfs", "sda")
    export(SLURM_MEM_PER_NODE=160)
    assert not resolved(cache=["a:70M"]).notes
    resolution = resolved(cache=["a:300M", "b:100M", f"{disk}:1G"], memory="20M")
    tiers = [(tier.size, tier.in_memory) for tier in resolution.settings.tiers]
    assert tiers == [(45 * MIB, True), (15 * MIB, True), (GIB, False)]
    assert "only 60 MiB" in resolution.notes[0]


def test_a_tier_leaves_room(resolved, monkeypatch, mount):
    mount(".", "xfs", "sda")
    monkeypatch.setattr("milkweed.config.storage.room_in", lambda path: 100 * GIB)
    tiers = resolved(cache=["a", "b:25%", "odd:name/c"]).settings.tiers
    assert [tier.size for tier in tiers] == [80 * GIB, 25 * GIB, 80 * GIB]
    assert [tier.share for tier in tiers] == [0.8, 0.25, 0.8]


def test_the_pool_is_on_a_network_mount(resolved, mount, export):
    export(SCRATCH=(lustre := mount("scratch", "lustre")))
    assert resolved(nodes="2").settings.pool == lustre / ".milkweed-pools"
    home = mount("home", "nfs4")
    assert resolved(nodes="2").settings.pool == home / ".cache/milkweed/pools"


@pytest.mark.parametrize(
    ("kind", "is_shared"),
    [("fuse", True), ("fuse.quobyte", True), ("gfs2", True), ("fuse.fuse-overlayfs", False)],
)
def test_a_kind_that_is_not_known_to_be_local_is_shared(resolved, mount, export, kind, is_shared):
    mount("home", "ext4")
    export(SCRATCH=(scratch := mount("scratch", kind)))
    assert (resolved(nodes="2").settings.pool == scratch / ".milkweed-pools") == is_shared


def test_of_many_disks_the_fastest_eight_are_taken(resolved, mount):
    mount("a-spinning-disk", "xfs", "sda", rotational=1)
    fast = [mount(f"fast{n}", "xfs", f"nvme{n}n1") for n in range(8)]
    assert [tier.path for tier in resolved().settings.tiers] == fast


@pytest.mark.parametrize(
    ("membership", "limit_file"),
    [
        ("0::/job/step", "job/memory.max"),
        ("4:memory:/job/step", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_memory_is_a_share_of_the_tightest_cgroup(resolved, monkeypatch, membership, limit_file):
    Path("cgroup").write_text(f"1:cpu:/\n{membership}\n")
    Path(limit_file).with_name("step").mkdir(parents=True)
    Path(limit_file).write_text(f"{160 << 20}\n")
    (Path(limit_file).with_name("step") / Path(limit_file).name).write_text("max\n")
    monkeypatch.setattr(memory_limits, "MEMBERSHIPS", Path("cgroup"))
    monkeypatch.setattr(memory_limits, "CGROUPS", Path())
    assert resolved().settings.memory == 10 << 20
    assert resolved(memory="50%").settings.memory == 80 << 20


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {
                "job/memory.max": 900,
                "job/memory.high": 800,
                "job/memory.current": 790,
                "job/memory.stat": "file 600\nshmem 300\nactive_file 100\ninactive_file 200",
            },
        ),
        (
            "4:memory:/a/path/of/the/host",
            {
                "memory/memory.limit_in_bytes": 800,
                "memory/memory.usage_in_bytes": 790,
                "memory/memory.stat": "active_file 1\ntotal_active_file 100\ntotal_inactive_file 200",
            },
        ),
    ],
)
def test_page_cache_counts_as_left_and_a_tmpfs_does_not(monkeypatch, membership, files):
    for name, content in {"cgroup": membership, **files}.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(f"{content}\n")
    monkeypatch.setattr(memory_limits, "MEMBERSHIPS", Path("cgroup"))
    monkeypatch.setattr(memory_limits, "CGROUPS", Path())
    assert [cgroup.left() for cgroup in memory_limits.limiting_cgroups()] == [310]


@pytest.mark.parametrize(
    "limit",
    [
        {"SLURM_MEM_PER_NODE": 160},
        {"SLURM_MEM_PER_CPU": 40, "SLURM_CPUS_ON_NODE": 4},
        {"SLURM_MEM_PER_GPU": 80, "SLURM_GPUS_ON_NODE": 2},
    ],
)
def test_slurm_s_limit_counts_without_a_cgroup(resolved, export, limit):
    export(**limit)
    assert resolved().settings.memory == 10 << 20


def test_the_address_is_on_the_fastest_interface_that_leads_out(resolved, monkeypatch):
    found = [
        Interface("lo", "127.0.0.1", 0),
        Interface("docker0", "172.17.0.1", 400_000),
        Interface("eth0", "10.0.0.1", 25_000),
        Interface("ib1", "10.2.0.1", 200_000),
        Interface("ib0", "10.1.0.1", 200_000),
    ]
    monkeypatch.setattr(network, "interfaces", lambda: found)
    monkeypatch.setattr(network, "ROUTES", Path("no-routes"))
    assert resolved(nodes="2", listen=None).settings.listen == "10.1.0.1"
    assert resolved(listen=None).settings.listen == "127.0.0.1"

    del found[2:]
    alone = resolved(nodes="2", listen=None, cache=["c"])
    assert alone.settings.nodes == 1
    assert "give --listen" in alone.notes[0]


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("office", {"type": "65534", "uevent": "DEVTYPE=wireguard"}),
        ("bridged", {"type": "1", "uevent": "", "tun_flags": "0x1002"}),
        ("overlay", {"type": "1", "uevent": "DEVTYPE=vxlan"}),
        ("campus", {"type": "778", "uevent": ""}),
        ("tailscale0", {}),
    ],
)
def test_a_tunnel_is_the_last_resort(resolved, monkeypatch, name, files):
    for device, contents in {name: files, "eth0": {"type": "1", "uevent": ""}}.items():
        Path("net", device).mkdir(parents=True)
        for file, content in contents.items():
            Path("net", device, file).write_text(f"{content}\n")
    Path("routes").write_text(f"{name}\t00000000\n")
    found = [Interface(name, "100.64.0.1", 10_000), Interface("eth0", "10.0.0.1", 0)]
    monkeypatch.setattr(network, "interfaces", lambda: found)
    monkeypatch.setattr(network, "ROUTES", Path("routes"))
    monkeypatch.setattr(network, "DEVICES", Path("net"))
    assert resolved(nodes="2", listen=None).settings.listen == "10.0.0.1"
    found.pop()
    assert resolved(nodes="2", listen=None).settings.listen == "100.64.0.1"


def test_listen_takes_an_interface(resolved):
    assert resolved(listen="lo").settings.listen == "127.0.0.1"
