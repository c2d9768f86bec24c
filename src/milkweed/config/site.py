"""The ceilings that a site sets under [limits], which no option can raise."""

import os
import re
from collections.abc import Mapping
from typing import Any

from milkweed.abi.settings import Site
from milkweed.base.memory_limits import memory_limit
from milkweed.base.sizes import parse_size
from milkweed.config.options import parse_age, parse_amount, parse_path
from milkweed.errors import UsageError

LIMIT_KEYS = ("cache", "memory", "keep")
KUBELET_SHARE = 0.2  # By default, pods are evicted when less than 15% of a disk is free.


def site_of(limits: Mapping[str, str], file: str) -> Site:
    """Parses the site's limits. `keep` is either an age or a size."""
    fields: dict[str, Any] = {}
    for key, text in limits.items():
        try:
            if key == "public":
                fields[key] = parse_path(text)
            elif key == "memory":
                fields["memory"] = parse_amount(text).of(memory_limit)
            elif key == "keep" and re.fullmatch(r"[\d.]+ *(s|min|h|d|w|days?)", text.strip(), re.I):
                fields["kept_seconds"] = int(parse_age(text))
            else:
                fields["kept_bytes" if key == "keep" else key] = parse_size(text)
        except UsageError as error:
            raise UsageError(f"{key} in {file}: {error}") from None
    free_share = KUBELET_SHARE if os.environ.get("KUBERNETES_SERVICE_HOST") else 0.0
    return Site(file=file, free_share=free_share, **fields)
