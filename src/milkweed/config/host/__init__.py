"""What this machine offers: disks, memory, a network, and a directory that others see."""

from milkweed.config.host.disks import local_disks, room_in, size_of_disk
from milkweed.config.host.memory import default_memory
from milkweed.config.host.mounts import is_in_memory, is_writable, mounts_to_cache, nearest_existing
from milkweed.config.host.protection import protected_devices, protected_place
from milkweed.config.host.scratch import tiers_of_any_user
from milkweed.config.host.shared_directory import default_pool, is_on_the_network, name_across_nodes

__all__ = [
    "default_memory",
    "default_pool",
    "is_in_memory",
    "is_on_the_network",
    "is_writable",
    "local_disks",
    "mounts_to_cache",
    "name_across_nodes",
    "nearest_existing",
    "network",
    "protected_devices",
    "protected_place",
    "room_in",
    "size_of_disk",
    "tiers_of_any_user",
]
