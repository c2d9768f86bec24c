import os
import uuid

import pytest

pytest.importorskip("botocore", reason="needs the s3 extra")
pytest.importorskip("obstore", reason="needs the s3 extra")

from sources.objects.minio import HOW_TO_GET_IT, Minio, aws_variables, find_minio
from sources.objects.proxy import Proxy


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    if not find_minio():
        pytest.skip(HOW_TO_GET_IT)
    server = Minio(tmp_path_factory.mktemp("minio"))
    yield server
    server.close()


@pytest.fixture
def proxy(minio, monkeypatch):
    """The AWS variables lead through it to MinIO, and nowhere else."""
    proxy = Proxy(minio.port)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in aws_variables(proxy.url, **minio.keys).items():
        monkeypatch.setenv(name, value)
    yield proxy
    proxy.close()


class Bucket:
    """A prefix of a new bucket, and the directory where it is to appear."""

    def __init__(self, minio, path):
        self._minio, self.path = minio, path
        self.name = f"bucket-{uuid.uuid4().hex[:12]}"
        self.url = f"s3://{self.name}/set"
        self.word = f"{path}={self.url}"
        minio.put(self.name, {"set-beside/other": b"not in the dataset"})

    def put(self, objects):
        self._minio.put(self.name, {f"set/{key}": content for key, content in objects.items()})
        return objects

    def upload(self, folder):
        self._minio.upload(folder, self.name, "set/")

    def delete(self, key):
        self._minio.s3.delete_object(Bucket=self.name, Key=f"set/{key}")


@pytest.fixture
def bucket(minio, proxy, tmp_path):
    return Bucket(minio, tmp_path / "mount" / "data")


@pytest.fixture
def reader(cluster, bucket):
    """Starts a puppet whose D is the bucket's directory."""

    def start(*arguments, **options):
        puppet = cluster.puppet(bucket.word, *arguments, **options)
        puppet(f"D = {str(bucket.path)!r}")
        return puppet

    return start
