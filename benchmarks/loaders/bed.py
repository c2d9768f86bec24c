"""Prepares what a case needs (data, environment, source), runs it, and checks what it read."""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from statistics import median

from case import LATENCIES
from environments import UnavailableError, environment_for, run_or_explain
from images import CLASSES, write_images

HERE = Path(__file__).resolve().parent
sys.path[1:1] = [str(HERE.parent), str(HERE.parent.parent / "tests")]
from rig import NoSlowSourceError, slow_source  # noqa: E402
from sources.objects.proxy import Proxy  # noqa: E402
from sources.objects.servers import Minio, aws_variables  # noqa: E402

READ_IMAGE_FILES = ("pytorch", "torchdata", "tfdata")
BUCKET = "datasets"
CASE_SECONDS = 3600
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "NO_GCE_CHECK": "true",
    "TF_CPP_MIN_LOG_LEVEL": "2",
}


def leave_the_network():
    """Starts this program again where there is only loopback, and returns whether that is so."""
    if os.environ.get("LOADERS_ISOLATED"):
        return True
    words = ["unshare", "--map-root-user", "--net", "--mount"]
    words += ["sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*words, "true"], capture_output=True).returncode
    ):
        return False
    sys.stdout.flush()
    os.execvpe(
        words[0], [*words, sys.executable, *sys.argv], os.environ | {"LOADERS_ISOLATED": "1"}
    )


class Bed(ExitStack):
    def __init__(self, work, s3_delay, slow_delay=0.0):
        super().__init__()
        self._work, self._s3_delay, self._slow_delay = work, s3_delay, slow_delay
        (work / "data").mkdir(parents=True, exist_ok=True)
        self._scratch = Path(self.enter_context(tempfile.TemporaryDirectory(dir=work)))
        self._uploaded = set()

    def run(self, case):
        """Raises UnavailableError. Every run starts with an empty cache."""
        python, _ = environment_for(case.loader, self._work)
        name = self._prepare(case, python)
        with tempfile.TemporaryDirectory(dir=self._scratch) as scratch:
            place = dataset = self._place(case.source, name)
            variables = os.environ | OFFLINE | {"LOADERS_SCRATCH": scratch}
            if case.source == "s3":
                variables = {k: v for k, v in variables.items() if not k.startswith("AWS_")}
                minio, proxy = self._s3
                proxy.delay = _delays(*LATENCIES[case.latency]) if case.latency else self._s3_delay
                variables |= aws_variables(proxy.url, **minio.keys)
                variables |= {"AWS_REGION": minio.region, "AWS_ALLOW_HTTP": "true"}
                if case.milkweed:
                    place, dataset = f"{scratch}/bucket", f"{scratch}/bucket={place}"
            words = [python, HERE / "measure.py", json.dumps(asdict(case)), place, scratch]
            if case.milkweed:
                cache = ["--quiet", "--cache", f"{scratch}/cache:50%"]
                words = [sys.executable, "-m", "milkweed", "run", *cache, dataset, "--", *words]
            run_or_explain(words, CASE_SECONDS, env=variables)
            ranks = [json.loads(path.read_text()) for path in Path(scratch).glob("rank-*.json")]
        return _figures(case, ranks)

    def _prepare(self, case, python):
        def make(name, write):
            if not (folder := self._work / "data" / name).exists():
                write(part := Path(tempfile.mkdtemp(dir=self._scratch)))
                part.rename(folder)
            return folder

        def convert(part):
            words = [python, HERE / "convert.py", case.loader, images, part]
            run_or_explain(words, CASE_SECONDS, env=os.environ | OFFLINE)

        name = f"{case.dataset}-{case.samples}"
        images = make(name, lambda part: write_images(case.dataset, case.samples, part))
        if case.loader in READ_IMAGE_FILES:
            return name
        return make(f"{name}-{case.loader}", convert).name

    def _place(self, source, name):
        if source != "s3":
            return str((self._slow_mirror if source == "slow" else self._work / "data") / name)
        minio, _ = self._s3
        if name not in self._uploaded:
            minio.upload(self._work / "data" / name, BUCKET, f"{name}/")
            minio.make_public(BUCKET)  # for curl
            self._uploaded.add(name)
        return f"s3://{BUCKET}/{name}"

    @cached_property
    def _s3(self):
        if not Minio.find():
            raise UnavailableError(Minio.how_to_get_it())
        self.callback((minio := Minio(self._scratch / "minio")).close)
        self.callback((proxy := Proxy(minio.port, self._s3_delay)).close)
        return minio, proxy

    @cached_property
    def _slow_mirror(self):
        latency_us = round(self._slow_delay * 1e6)
        # Paged, since FFCV maps its file.
        mirror = slow_source(self._work / "data", latency_us, mib_per_s=0, paged=True)
        try:
            mount, _ = self.enter_context(mirror)
        except NoSlowSourceError as error:
            raise UnavailableError(str(error)) from None
        return mount


def _delays(mean, deviation):
    """From a gamma distribution, which is never negative, and has a long tail when it is wide."""
    return partial(random.Random(0).gammavariate, (mean / deviation) ** 2, deviation**2 / mean)


def _figures(case, ranks):
    """A loader that skipped or repeated samples gets no figure."""
    labels = (index % CLASSES for index in range(case.samples))
    expected, rates = Counter(filter(case.wants, labels)), []
    for epoch in zip(*ranks, strict=True):
        seen = Counter(label for rank in epoch for label in rank["labels"])
        if seen != expected:
            raise UnavailableError(f"wrong samples: {seen.total()} for {expected.total()}")
        rates.append(seen.total() / max(rank["seconds"] for rank in epoch))
    return {
        "first_batch": max(rank[0]["first_batch"] for rank in ranks),
        "first_epoch": rates[0],
        "later_epochs": median(rates[1:]) if rates[1:] else None,
    }
