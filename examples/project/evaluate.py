"""A job of its own, which prints the loss of each newest checkpoint until the training is done."""

import time
from pathlib import Path

import rhymes
import torch
import transformers

OUTPUTS = Path("outputs")

evaluated, is_done = None, False
while not is_done:
    time.sleep(1)
    is_done, newest = (OUTPUTS / "done").exists(), OUTPUTS / "newest"
    if newest.exists() and (name := newest.read_text()) != evaluated:
        model = transformers.AutoModelForCausalLM.from_pretrained(OUTPUTS / name)
        tokens = torch.tensor(rhymes.tokenized_lines()[:4]["input_ids"])
        print(f"{name} loss {model(tokens, labels=tokens).loss.item():.8f}", flush=True)
        evaluated = name
