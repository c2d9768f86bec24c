"""A real MooseFS in namespaces of its own: a master, a chunk server, and a client for each node."""

import os
import shutil
from pathlib import Path

import pytest
from testbed import Cluster, wait_until

MASTER = "10.77.0.1"  # on the namespace's loopback, since a chunk server refuses a master on 127.x
PROGRAMS = ["mfsmaster", "mfschunkserver", "mfsmount", "ip", "nsenter", "unshare"]
COMMON = "WORKING_USER = root\nWORKING_GROUP = root\nNICE_LEVEL = 0\nDISABLE_OOM_KILLER = 0\n"
MASTER_PORT = f":{9421:04X} "


class Moose:
    """Each node sees its own client at `path`. The test itself writes through one more, `files`."""

    def __init__(self, folder: Path, nodes: int, mount_options: str = "") -> None:
        if os.geteuid() or not os.path.exists("/dev/fuse") or not all(map(shutil.which, PROGRAMS)):
            pytest.skip("needs root, FUSE, and moosefs-master, -chunkserver and -client")
        self._servers, self._folder, self._nodes = Cluster(folder), folder, nodes
        self._mount_options = mount_options
        self.path = folder / "mounted"

    def start(self) -> None:
        network = f"ip link set lo up && ip address add {MASTER}/32 dev lo"
        script = f"{network} && echo ready && exec sleep 3600"
        holder = self._servers.start(["unshare", "--net", "--mount", "sh", "-c", script])
        wait_until(lambda: holder.stdout, "the namespaces")
        self._proc = Path(f"/proc/{holder.popen.pid}")
        self._inside = ["nsenter", "--target", holder.popen.pid, "--net", "--mount"]
        (exports := self._folder / "exports").write_text(f"{MASTER} / rw,alldirs,maproot=0:0\n")
        self._serve("mfsmaster", f"EXPORTS_FILENAME = {exports}\n")
        wait_until(lambda: MASTER_PORT in (self._proc / "net/tcp").read_text(), "the master")
        (chunks := self._folder / "chunks").mkdir()
        (disks := self._folder / "disks").write_text(f"{chunks}\n")
        settings = f"MASTER_HOST = {MASTER}\nHDD_CONF_FILENAME = {disks}\nHDD_TEST_SPEED = 0\n"
        self._chunk_server = self._serve("mfschunkserver", settings)
        self._clients = [self._mount(node) for node in range(self._nodes + 1)]
        self.path.mkdir()
        self.files = self._from_outside(self._clients[-1])
        (self.files / "first").write_text("This waits for the chunk server.")

    def _serve(self, program: str, settings: str) -> int:
        (state := self._folder / program).mkdir()
        (state / "metadata.mfs").write_text("MFSM NEW")
        (file := state / "settings").write_text(f"{COMMON}DATA_PATH = {state}\n{settings}")
        return self._servers.start([*self._inside, program, "-f", "-c", file, "start"]).popen.pid

    def _mount(self, node: int) -> Path:
        (point := self._folder / f"client-{node}").mkdir()
        options = f"mfsmaster={MASTER},mfsnice=0,mfsallowoomkiller{self._mount_options}"
        self._servers.start([*self._inside, "mfsmount", "-f", "-o", options, point])
        wait_until(lambda: f" {point} " in (self._proc / "mounts").read_text(), "a client")
        return point

    def _from_outside(self, point: Path) -> Path:
        return self._proc / "root" / point.relative_to("/")

    def on(self, node: int) -> list[object]:
        """The words that run a command on that node."""
        script = f'mount --bind {self._clients[node]} {self.path} && exec "$@"'
        return [*self._inside, "unshare", "--mount", "sh", "-c", script, "-"]

    def limit_link(self, megabits: int) -> None:
        """Limits what the servers send to all clients together. Nodes reach each other freely."""
        script = f"""
            tc qdisc replace dev lo root handle 1: htb
            tc class replace dev lo parent 1: classid 1:1 htb rate {megabits}mbit burst 512k cburst 512k
            tc filter replace dev lo parent 1: protocol ip u32 match ip src {MASTER} flowid 1:1
        """
        self._servers.start([*self._inside, "sh", "-ec", script]).finish()

    def bytes_sent(self) -> int:
        """By the chunk server so far, as the kernel counts. What it has stored counts too."""
        figures = Path(f"/proc/{self._chunk_server}/io").read_text().split()
        return int(figures[figures.index("wchar:") + 1])

    def stop(self) -> None:
        """Unmounts first, since a killed client can wait for ever on its own mount."""
        for point in getattr(self, "_clients", []):
            self._servers.start([*self._inside, "umount", "-cfl", point]).popen.wait()
        self._servers.close()
