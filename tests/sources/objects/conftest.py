"""S3_SERVER picks the server: minio, seaweedfs or simple. By default it is MinIO, if that is here."""

import os
import uuid
from contextlib import closing

import pytest
from sources.objects.proxy import Proxy
from sources.objects.servers import Minio, SeaweedFS, aws_variables
from sources.objects.simple_server import SimpleServer

SERVERS = {"minio": Minio, "seaweedfs": SeaweedFS, "simple": SimpleServer}


@pytest.fixture(scope="session")
def kind_of_server():
    default = "minio" if Minio.find() or os.environ.get("CI") else "simple"
    kind = SERVERS[os.environ.get("S3_SERVER") or default]
    if kind is not SimpleServer and not kind.find():
        pytest.fail(kind.how_to_get_it(), pytrace=False)
    return kind


@pytest.fixture(scope="session")
def shared_server(kind_of_server, tmp_path_factory):
    with closing(kind_of_server(tmp_path_factory.mktemp("server"))) as server:
        yield server


@pytest.fixture
def server(request):
    if request.node.get_closest_marker("simple_server"):
        with closing(SimpleServer()) as server:
            yield server
    else:
        yield request.getfixturevalue("shared_server")


@pytest.fixture
def proxy(server, monkeypatch):
    """The AWS variables lead through it to the server, and nowhere else."""
    proxy = Proxy(server.port)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in aws_variables(proxy.url, **server.keys).items():
        monkeypatch.setenv(name, value)
    yield proxy
    proxy.close()


class Bucket:
    """A prefix of a new bucket, and the directory where it is to appear."""

    def __init__(self, server, path):
        self._server, self.path = server, path
        self.name = f"bucket-{uuid.uuid4().hex[:12]}"
        self.url = f"s3://{self.name}/set"
        self.word = f"{path}={self.url}"
        server.put(self.name, {"set-beside/other": b"not in the dataset"})

    def put(self, objects):
        self._server.put(self.name, {f"set/{key}": content for key, content in objects.items()})
        return objects

    def upload(self, folder):
        self._server.upload(folder, self.name, "set/")

    def delete(self, key):
        self._server.delete(self.name, f"set/{key}")


@pytest.fixture
def bucket(server, proxy, tmp_path):
    return Bucket(server, tmp_path / "mount" / "data")


@pytest.fixture
def reader(cluster, bucket):
    """Starts a puppet whose D is the bucket's directory."""

    def start(*arguments, **options):
        puppet = cluster.puppet(bucket.word, *arguments, **options)
        puppet(f"D = {str(bucket.path)!r}")
        return puppet

    return start
