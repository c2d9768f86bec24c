"""One node of weights.py: loads the model when it is told to, and times that and a forward pass.

    weights_loader.py WAY REPOSITORY HUB DISK

Prints an empty line when it is ready, and goes on at a line of input. It stays until its input ends,
as a node that went on to train would.
"""

import hashlib
import subprocess
import sys
import time

import torch
from runai_model_streamer import SafetensorsStreamer
from transformers import GPT2Config, GPT2LMHeadModel
from transformers.utils import cached_file


def streamed(repository: str, hub: str, together: bool) -> GPT2LMHeadModel:
    config = GPT2Config.from_pretrained(repository, cache_dir=hub)
    path = cached_file(repository, "model.safetensors", cache_dir=hub)
    with SafetensorsStreamer() as streamer:
        streamer.stream_file(path, is_distributed=together)
        weights = dict(streamer.get_tensors())
    return GPT2LMHeadModel.from_pretrained(None, config=config, state_dict=weights)


def load(way: str, repository: str, hub: str, disk: str) -> GPT2LMHeadModel:
    if way.startswith("stream"):
        return streamed(repository, hub, together=way == "stream-together")
    if way == "copy":
        subprocess.run(["cp", "-RP", hub, disk], check=True)
    return GPT2LMHeadModel.from_pretrained(repository, cache_dir=hub if way == "hub" else disk)


def main(way: str, repository: str, hub: str, disk: str) -> None:
    if way == "stream-together":
        torch.distributed.init_process_group("gloo")
    print(flush=True)
    sys.stdin.readline()
    started = time.perf_counter()
    model = load(way, repository, hub, disk)
    with torch.no_grad():
        logits = model(torch.arange(16)[None]).logits
    seconds = time.perf_counter() - started
    print(seconds, hashlib.sha256(logits.numpy().tobytes()).hexdigest()[:12], flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
