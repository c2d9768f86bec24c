"""One measurement's settings."""

from dataclasses import dataclass

MODES = ("single", "ddp", "filtered")
DDP_RANKS = 2
KEPT_LABELS = (0, 1)  # when filtered
LATENCIES = {"steady": (0.017, 0.001), "jittery": (0.059, 0.059)}  # mean and deviation, in seconds


@dataclass(frozen=True)
class Case:
    loader: str
    dataset: str
    samples: int
    source: str
    milkweed: bool
    workers: int = 2
    batch: int = 64
    mode: str = "single"
    model: bool = False
    epochs: int = 2
    latency: str | None = None  # of the store: one of LATENCIES, in place of the bed's fixed one

    @property
    def ranks(self):
        return DDP_RANKS if self.mode == "ddp" else 1

    def wants(self, label):
        return self.mode != "filtered" or label in KEPT_LABELS
