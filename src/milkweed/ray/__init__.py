"""milkweed on a Ray cluster that is already running.

cache = milkweed.ray.Cache("/lustre/imagenet")
ray.init(address="auto", runtime_env=cache.runtime_env)
with cache:
    tuner.fit()
"""

from milkweed.ray.cache import Cache

__all__ = ["Cache"]
