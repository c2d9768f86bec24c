"""Names a job by where its first node listens, as the command or the variables tell it."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from milkweed.config.launchers.commands import UNKNOWN, calls, leading_options, script_in
from milkweed.config.launchers.launch import (
    BY_HAND,
    Launch,
    host_of,
    is_loopback,
    is_number,
    job_name,
    number,
)

Options = Mapping[str, str]
C10D_PORT = 29400


class Program(NamedTuple):
    """A launcher that is run on each node. From `nodes` to `run`, the fields name its options."""

    name: str
    spellings: tuple[str, ...]
    nodes: str
    rank: str
    host: str
    port: str
    defaults: Options
    complete: Callable[[Options], Options] = dict  # adds what it takes from elsewhere
    starts_others: Callable[[Options], bool] = lambda _: False
    inside: str = ""  # what to type if it starts the others
    endpoint: str = ""  # HOST:PORT, in place of those two
    run: str = ""  # tells apart the jobs at one endpoint

    @property
    def options(self) -> list[str]:
        return [self.nodes, self.rank, self.host, self.port, self.endpoint, self.run]


def _with_torchruns_variables(given: Options) -> Options:
    if "standalone" in given:
        return {}
    variables = {name[4:].lower(): text for name, text in os.environ.items() if name[:4] == "PET_"}
    return {**variables, **given}


def _with_accelerates_file(given: Options) -> Options:
    import yaml

    home = (
        os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME', '~/.cache')}/huggingface"
    )
    usual = "" if "cpu" in given else os.path.expanduser(f"{home}/accelerate/default_config.yaml")
    try:
        path = Path(given.get("config_file", usual))
        config = dict(yaml.safe_load(path.read_bytes())) if path.is_file() else {}
        for section in ("deepspeed_config", "mpirun_config"):
            config.update(config.get(section) or {})
    except (OSError, TypeError, ValueError, yaml.YAMLError):
        config = {}  # accelerate has its own words for this
    return {**{name: str(value) for name, value in config.items() if value is not None}, **given}


def _accelerate_starts_others(options: Options) -> bool:
    is_deepspeed = "use_deepspeed" in options or options.get("distributed_type") == "DEEPSPEED"
    is_by_hand = options.get("deepspeed_multinode_launcher") in ("standard", "nossh")
    is_several = options.get("num_machines", "1") != "1"
    return is_several and ("mpirun_hostfile" in options or (is_deepspeed and not is_by_hand))


def _with_deepspeeds_hosts(given: Options) -> Options:
    try:
        path = Path(given.get("hostfile") or given.get("H") or "/job/hostfile")
        lines = path.read_text(errors="replace").splitlines() if path.is_file() else []
    except (OSError, ValueError):
        lines = []
    hosts = sum("slots=" in line.partition("#")[0] for line in lines)
    if hosts < 2:
        return {}
    if included := given.get("include") or given.get("i"):
        hosts = included.count("@") + 1
    return {"num_nodes": UNKNOWN if given.keys() & {"exclude", "e"} else str(hosts), **given}


TORCHRUN = Program(
    "torchrun",
    ("torchrun", "torch.distributed.run", "torch.distributed.launch"),
    *("nnodes", "node_rank", "master_addr", "master_port"),
    defaults={"master_addr": "127.0.0.1", "master_port": "29500"},
    complete=_with_torchruns_variables,
    endpoint="rdzv_endpoint",
    run="rdzv_id",
)
PROGRAMS = (
    TORCHRUN,
    Program(
        "accelerate",
        ("accelerate launch", "accelerate-launch", "accelerate.commands.launch"),
        *("num_machines", "machine_rank", "main_process_ip", "main_process_port"),
        defaults={"main_process_port": "29500"},
        complete=_with_accelerates_file,
        starts_others=_accelerate_starts_others,
        inside="accelerate launch ... --no_python",
    ),
    Program(
        "DeepSpeed",
        ("deepspeed",),
        *("num_nodes", "node_rank", "master_addr", "master_port"),
        defaults={"master_port": "29500"},
        complete=_with_deepspeeds_hosts,
        starts_others=lambda given: "no_ssh" not in given and given.get("num_nodes", "1") != "1",
        inside="deepspeed ... --no_python --no_local_rank",
    ),
    Program(
        "Fabric",
        ("fabric run",),
        *("num_nodes", "node_rank", "main_address", "main_port"),
        defaults={"main_port": "29400"},
    ),
)


def in_command(command: Sequence[str]) -> Launch | None:
    """Returns the launch of a known program, which may stand behind `uv run` or in a shell script."""
    called = [(program, rest) for program in PROGRAMS for rest in calls(command, program.spellings)]
    for program, rest in called:
        if launch := _launch_by(program, leading_options(rest, program.options), program.defaults):
            return launch._replace(is_inferred=program is not TORCHRUN)
    if called or not (script := script_in(command)):
        return None
    for program in PROGRAMS:
        # A script may well pass the address in a way that we cannot see.
        defaults = {**program.defaults, program.host: UNKNOWN}
        if script.calls(program.spellings) and (
            launch := _launch_by(program, script.options(program.options), defaults)
        ):
            return launch
    return None


def in_variables(trusts_rank: bool) -> Launch | None:
    """Returns the launch that PyTorch's variables describe, as under Kubeflow and Lightning.
    WORLD_SIZE counts ranks, so it gives no count of nodes."""
    options = dict(_with_torchruns_variables({}))
    node = number("NODE_RANK")
    if is_uncounted := "nnodes" not in options:
        if number("WORLD_SIZE") == 1:
            return None
        if node is None and not (trusts_rank and "RANK" in os.environ and exported()):
            return None
        options["nnodes"] = str(node + 1) if node else UNKNOWN
    options.setdefault("node_rank", str(number("RANK") or node or 0))
    address = {name: os.environ.get(name.upper()) or UNKNOWN for name in TORCHRUN.defaults}
    launch = _launch_by(TORCHRUN._replace(complete=dict), options, address)
    if launch and launch.job is None:
        advice = f"this is one of several nodes, but MASTER_ADDR or MASTER_PORT is not set{BY_HAND}"
        return launch._replace(advice=advice)
    return launch and launch._replace(launcher="PyTorch's variables", is_uncounted=is_uncounted)


def exported() -> str | None:
    host, port = os.environ.get("MASTER_ADDR"), number("MASTER_PORT")
    return _joined(host, port) if host and port else None


def exported_job() -> str | None:
    return _job_at(endpoint) if (endpoint := exported()) else None


def _launch_by(program: Program, given: Options, defaults: Options) -> Launch | None:
    """Returns None for a single node. A launch with no `job` has only advice."""
    options = {**defaults, **program.complete(given)}
    launcher = f"{program.name}'s options"
    if program.starts_others(options):
        advice = (
            f"{program.name} starts the other nodes itself, so they do not cache. To pool the nodes' "
            f"caches, put milkweed inside: {program.inside} milkweed run DATASET -- COMMAND"
        )
        return Launch(launcher, advice=advice)
    count = options.get(program.nodes, "1")
    fewest, _, most = count.partition(":")  # the rest are not sure to come
    nodes, is_elastic = max(int(fewest), 1) if is_number(fewest) else 1, most not in ("", fewest)
    if nodes == 1 and not is_elastic and UNKNOWN not in count:
        return None
    host, port = options.get(program.host, UNKNOWN), options[program.port]
    endpoint = options.get(program.endpoint) or _joined(host, port)
    job = _job_at(endpoint, options.get(program.run, "none"))
    if UNKNOWN in job:
        advice = f"{program.name} has several nodes, but we cannot tell where they meet{BY_HAND}"
        return Launch(launcher, advice=advice) if nodes > 1 or is_elastic else None
    if endpoint.strip("[]") == host_of(endpoint):
        endpoint = _joined(host_of(endpoint), C10D_PORT)
    rank = int(text) if is_number(text := options.get(program.rank, "")) else 0
    launch = Launch(launcher, nodes, job, rank, estimated=True, rendezvous=endpoint)
    return launch._replace(is_uncounted=UNKNOWN in fewest, is_elastic=is_elastic, is_inferred=True)


def _job_at(endpoint: str, run: str = "none") -> str:
    """Names a job as torchrun's rendezvous does, so that its nodes may use different programs."""
    host = host_of(endpoint)
    if is_loopback(host):
        # Each machine has a loopback of its own, and the others know this one by its name.
        endpoint = os.uname().nodename + endpoint.lstrip("[").removeprefix(host).lstrip("]")
    return job_name("torchrun", run, endpoint)


def _joined(host: str, port: object) -> str:
    return f"[{host}]:{port}" if ":" in host and host[0] != "[" else f"{host}:{port}"
