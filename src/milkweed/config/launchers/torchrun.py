"""torchrun, whether it starts milkweed or milkweed starts it."""

import os
from collections.abc import Sequence

from milkweed.config.launchers.launch import Launch, is_number, job_name, number

MODULES = ("torch.distributed.run", "torch.distributed.launch")
SWITCHES = ("standalone", "m", "module", "no_python", "run_path", "virtual_local_rank", "use_env")
DEFAULTS = {
    "nnodes": "1",
    "node_rank": "0",
    "rdzv_id": "none",
    "rdzv_endpoint": "",
    "master_addr": "127.0.0.1",
    "master_port": "29500",
}


def worker() -> Launch | None:
    nodes, run = number("GROUP_WORLD_SIZE"), os.environ.get("TORCHELASTIC_RUN_ID")
    if not nodes or run is None:
        return None
    # TORCHELASTIC_RESTART_COUNT is left out: it rises only on the node whose worker failed.
    job = job_name("torchrun", run, os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT"))
    return Launch("torchrun", nodes, job, number("RANK") or 0)


def is_elastic(command: Sequence[str]) -> bool:
    """Whether the command is a torchrun whose job may grow, by --nnodes MIN:MAX."""
    fewest, _, most = _values(command)["nnodes"].partition(":")
    return most not in ("", fewest)


def wrapped(command: Sequence[str]) -> Launch | None:
    value = _values(command)
    fewest = value["nnodes"].partition(":")[0]  # the rest are not sure to come
    if not is_number(fewest) or (int(fewest) < 2 and not is_elastic(command)):
        return None
    endpoint = value["rdzv_endpoint"] or f"{value['master_addr']}:{value['master_port']}"
    job = job_name("torchrun", value["rdzv_id"], endpoint)
    rank = int(value["node_rank"]) if is_number(value["node_rank"]) else 0
    return Launch("torchrun's options", max(int(fewest), 1), job, rank, estimated=True)


def _values(command: Sequence[str]) -> dict[str, str]:
    given = _options(command)
    if given is None or "standalone" in given:
        return DEFAULTS
    return {
        name: given.get(name, os.environ.get(f"PET_{name.upper()}", default))
        for name, default in DEFAULTS.items()
    }


def _options(command: Sequence[str]) -> dict[str, str] | None:
    """Those before the script's name, or None if the command is not torchrun."""
    words = iter(command)
    program = os.path.basename(next(words, ""))
    if program.startswith("python"):
        interpreter_switches = ("-u", "-m")
        if next((word for word in words if word not in interpreter_switches), "") not in MODULES:
            return None
    elif program != "torchrun":
        return None
    options = {}
    for word in words:
        if not word.startswith("-"):
            break
        flag, equals, value = word.lstrip("-").partition("=")
        name = flag.replace("-", "_")
        if not equals and name not in SWITCHES:
            value = next(words, "")
        # argparse takes any unambiguous beginning, and `--nnode` is a common one.
        meant = [known for known in DEFAULTS if known.startswith(name)]
        options[meant[0] if len(meant) == 1 else name] = value
    return options
