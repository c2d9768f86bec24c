"""Picks the client for a URL. Each has libraries of its own, which may not be installed."""

from milkweed.sources.objects.client import Client


def connect(url: str, attempts: int | None = None) -> Client:
    if url.startswith("s3://"):
        from milkweed.sources.objects.s3 import S3Client

        return S3Client(url, attempts)
    from milkweed.sources.objects.other_clouds import CloudClient

    return CloudClient(url, attempts)
