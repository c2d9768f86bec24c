"""Chooses the address at which peers reach this node."""

import ipaddress
import os
import socket
from pathlib import Path
from typing import NamedTuple

from milkweed.errors import UsageError

DEVICES = Path("/sys/class/net")
ROUTES = Path("/proc/net/route")
# Bridges and tunnels that lead to containers, virtual machines or a management controller.
PRIVATE_NAMES = (
    *("docker", "br-", "virbr", "podman", "cni", "lxcbr", "lxdbr", "sbr", "vboxnet", "vmnet"),
    *("flannel", "cali", "cilium", "kube-", "nodelocaldns", "tunl", "dummy", "idrac", "bmc"),
)
# A tunnel's speed is made up, often as 10 Gbit/s, and a VPN takes the default route. The kernel's
# word for a device is the surest sign; the name serves where /sys is hidden, or another namespace's.
TUNNEL_NAMES = ("tun", "tap", "wg", "tailscale", "zt", "nebula", "ppp", "ipsec", "vpn", "cscotun")
TUNNEL_DEVICES = {"DEVTYPE=wireguard", "DEVTYPE=vxlan", "DEVTYPE=geneve"}
# From linux/if_arp.h: PPP, IP in IPv4 and in IPv6, SIT, GRE in both, and no link layer at all.
TUNNEL_LINK_TYPES = {"512", "768", "769", "776", "778", "823", "65534"}


class Interface(NamedTuple):
    name: str
    address: str
    megabits: int  # 0 where the driver does not say


def interfaces() -> list[Interface]:
    """Returns those that are up, each with its best address: IPv4 first, and never link-local."""
    import psutil

    states = psutil.net_if_stats()
    found = []
    for name, entries in psutil.net_if_addrs().items():
        addresses = [
            entry.address
            for family in (socket.AF_INET, socket.AF_INET6)
            for entry in entries
            if entry.family == family and not ipaddress.ip_address(entry.address).is_link_local
        ]
        state = states.get(name.partition(":")[0])
        if addresses and state and state.isup:
            found.append(Interface(name, addresses[0], state.speed))
    return found


def fastest_interface() -> Interface | None:
    """Returns the fastest that reaches other nodes. A tunnel is the last resort. Ties go to the
    default route, and then to the first name, so that all nodes choose alike."""
    routed = _default_route_interfaces()
    return min(
        (interface for interface in interfaces() if _reaches_other_nodes(interface)),
        key=lambda it: (_is_tunnel(it.name), -it.megabits, it.name not in routed, it.name),
        default=None,
    )


def own_address(text: str) -> str:
    """Turns an address, an interface or a host name into an address of this node."""
    try:
        addresses = [str(ipaddress.ip_address(text.strip("[]")))]
    except ValueError:
        known = {interface.name: interface.address for interface in interfaces()}
        addresses = [known[text]] if text in known else _look_up(text)
        if not addresses:
            raise UsageError(
                f"{text!r} is not an address, a known host or an interface ({', '.join(known)})"
            ) from None
    if ipaddress.ip_address(addresses[0]).is_unspecified:
        raise UsageError(f"peers cannot connect to {text}: name one address or interface")
    for address in addresses:
        if _can_bind(address):
            return address
    raise UsageError(f"{text} is not an address of this node")


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _reaches_other_nodes(interface: Interface) -> bool:
    if is_loopback(interface.address) or interface.name.startswith(PRIVATE_NAMES):
        return False
    bridge_ports = DEVICES / interface.name / "brif"
    if not bridge_ports.is_dir():
        return True
    return any(not port.name.startswith(("veth", "tap", "vnet")) for port in bridge_ports.iterdir())


def _is_tunnel(name: str) -> bool:
    device = DEVICES / name.partition(":")[0]
    if name.startswith(TUNNEL_NAMES) or os.path.exists(device / "tun_flags"):
        return True
    try:
        link_type, facts = ((device / file).read_text() for file in ("type", "uevent"))
    except OSError:
        return False
    return link_type.strip() in TUNNEL_LINK_TYPES or not TUNNEL_DEVICES.isdisjoint(facts.split())


def _default_route_interfaces() -> set[str]:
    try:
        rows = [line.split() for line in ROUTES.read_text().splitlines()]
    except OSError:
        return set()
    return {row[0] for row in rows if row[1:2] == ["00000000"]}


def _look_up(host: str) -> list[str]:
    try:
        return [str(entry[4][0]) for entry in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []


def _can_bind(address: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.bind((address, 0))
    except OSError:
        return False
    return True
