"""Azure against Azurite. Google's XML API is S3's, so a public bucket of MinIO stands in for it."""

import base64
import json
import os
import secrets
import shutil
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
from azure.core.exceptions import AzureError
from azure.storage.blob import BlobServiceClient, generate_account_sas
from sources.archive.packing import noise, tar_of
from sources.objects.proxy import Answer, Cut, Proxy
from sources.objects.servers import Minio, free_port
from testbed import KIB, MIB, close_all, finish_all, make_dataset, wait_until, workloads

ACCOUNT, KEY = "milkweed", base64.b64encode(secrets.token_bytes(32)).decode()


def connection_string(url, key=KEY):
    return f"AccountName={ACCOUNT};AccountKey={key};BlobEndpoint={url}/{ACCOUNT};"


def program(variable, name):
    if not (path := shutil.which(os.environ.get(variable) or name)):
        pytest.skip(f"needs {name} on PATH or in ${variable}: see scripts/")
    return path


class Azurite:
    SCHEME, SHORT_PAGES = "az", b"?maxresults=20&"

    def __init__(self, folder):
        self.port = free_port()
        words = [program("AZURITE", "azurite-blob"), "--blobHost", "127.0.0.1", "--silent"]
        words += ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck"]
        env = {"PATH": os.environ["PATH"], "AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
        self._process = subprocess.Popen(
            [*words, "--blobPort", str(self.port)], env=env, cwd=folder, stdout=subprocess.DEVNULL
        )
        said = connection_string(f"http://127.0.0.1:{self.port}")
        self._service = BlobServiceClient.from_connection_string(said, retry_total=0)
        wait_until(lambda: self.create("first"), "Azurite")

    def create(self, bucket):
        with suppress(AzureError):
            return self._service.create_container(bucket)

    def put(self, bucket, objects):
        upload = self._service.get_container_client(bucket).upload_blob
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda key: upload(key, objects[key], overwrite=True), objects))

    def variables(self, url):
        return {"AZURE_STORAGE_CONNECTION_STRING": connection_string(url)}

    def variables_for_any_query(self, url):
        """A key signs the whole of a request, but a shared signature only itself."""
        signature = generate_account_sas(ACCOUNT, KEY, "co", "rl", "2099-01-01T00:00:00Z")
        said = f"SharedAccessSignature={signature};BlobEndpoint={url}/{ACCOUNT};"
        return {"AZURE_STORAGE_CONNECTION_STRING": said}

    def close(self):
        self._process.kill()
        self._process.wait()


class LikeGoogle(Minio):
    SCHEME, SHORT_PAGES = "gs", b"?max-keys=20&"

    def __init__(self, folder):
        program("MINIO", "minio")
        super().__init__(folder)

    def create(self, bucket):
        self.put(bucket, {})
        self.make_public(bucket)

    def variables(self, url):
        return {"STORAGE_EMULATOR_HOST": url}

    variables_for_any_query = variables


@pytest.fixture(scope="module", params=[Azurite, LikeGoogle])
def emulator(request, tmp_path_factory):
    with closing(request.param(tmp_path_factory.mktemp("emulator"))) as server:
        yield server


class Cloud:
    def __init__(self, emulator, cluster):
        self._emulator, self._name = emulator, f"b{uuid.uuid4().hex[:12]}"
        self.proxy, self.path = Proxy(emulator.port), cluster.folder / "shown"
        self.word = f"{self.path}={emulator.SCHEME}://{self._name}/set"
        emulator.create(self._name)
        emulator.put(self._name, {"set-beside/other": b"not in the dataset"})

    def put(self, objects):
        self._emulator.put(self._name, {f"set/{key}": value for key, value in objects.items()})


@pytest.fixture
def cloud(emulator, cluster, monkeypatch):
    """The variables lead to the emulator, and so never to a metadata server."""
    cloud = Cloud(emulator, cluster)
    for name in [name for name in os.environ if name.startswith(("AZURE_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    for name, value in (emulator.variables(cloud.proxy.url) | {"NO_PROXY": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    yield cloud
    cloud.proxy.close()


def is_download(request):
    return (
        request.head.startswith(b"GET")
        and request.is_download
        and "comp=list" not in request.target
    )


def reader(cluster, cloud):
    puppet = cluster.puppet(cloud.word)
    puppet(f"D = {str(cloud.path)!r}")
    return puppet


def test_three_nodes_download_each_object_once(cluster, cloud):
    loose = make_dataset(cluster.folder / "loose", 120, 16 * KIB, 40)
    cloud.put({str(path.relative_to(loose)): path.read_bytes() for path in loose.glob("*/*")})
    commands = workloads(cloud.path, 3, "--epochs", 2)
    finish_all([cluster.node(cloud.word, commands[n], n, 3, "1M") for n in range(3)])
    assert sum(map(is_download, cloud.proxy.requests)) == 120


def test_odd_names_and_a_large_object(cluster, cloud):
    names = ["a b/c d", "1+1", "100%", "%41%2F", "#1?x=y&z", "café/日本語", "deep/er/still"]
    cloud.put({name: name.encode() for name in names} | {"empty": b"", "large": noise(9 * MIB)})
    puppet = reader(cluster, cloud)
    puppet("small = [p for p in Path(D).rglob('*') if p.is_file() and p.name != 'large']")
    look = "{str(p.relative_to(D)): p.read_text() for p in small}"
    assert puppet(look) == {name: name for name in names} | {"empty": ""}
    assert puppet(
        "Path(D, 'large').read_bytes() == __import__('random').Random(0).randbytes(9 << 20)"
    )
    close_all([puppet])


def test_every_page_is_listed_despite_throttling(cluster, cloud, emulator):
    cloud.put({f"one/{n}": b"" for n in range(65)} | {"first": b"x"})
    cloud.proxy.rewrite = lambda head: head.replace(b"?", emulator.SHORT_PAGES, 1)
    faults = [Answer.error(503, "ServerBusy"), None, Answer.error(429, "SlowDown"), None, Cut(0)]
    cloud.proxy.fault = lambda request: faults.pop() if faults else None
    command = ["sh", "-c", f"ls {cloud.path}/one | wc -l"]
    env = emulator.variables_for_any_query(cloud.proxy.url)
    assert cluster.node(cloud.word, command, env=env).finish() == "65" and not faults
    targets = {request.target for request in cloud.proxy.requests}
    assert sum("marker=" in each or "continuation-token=" in each for each in targets) >= 3


def test_downloads_are_retried_and_never_give_another_version(cluster, cloud):
    cloud.put({"kept/a": noise(MIB), "replaced/a": b"old"})
    puppet = reader(cluster, cloud)
    puppet("os.listdir(D)")
    cloud.put({"replaced/a": b"new"})
    faults = [Cut(300 * KIB), Answer.error(503, "ServerBusy")]
    cloud.proxy.fault = lambda request: faults.pop() if faults else None
    assert puppet("len(Path(D, 'kept/a').read_bytes())") == MIB and not faults
    attempt = """
        try: said = Path(D, "replaced/a").read_text()
        except OSError as error: said = error.strerror
        said
    """
    assert puppet(attempt) == "Stale file handle"
    assert cloud.proxy.requests[-1].header("if-match") or cloud.proxy.requests[-2].header(
        "if-match"
    )
    close_all([puppet])


def test_archives_and_the_other_commands(cluster, cloud):
    cloud.put({"a.tar": tar_of(cluster.folder / "a.tar", ("a", b"alpha")).read_bytes()})
    env = {"HOME": str(cluster.folder)}
    for ending in ("/a.tar", "/*.tar"):
        assert (
            cluster.node(cloud.word + ending, ["cat", cloud.path / "a"], env=env).finish()
            == "alpha"
        )
    cluster.milkweed("stage", *cluster.options(1), cloud.word).finish()
    status = json.loads(cluster.milkweed("status", "--json", "--cache", cluster.cache(1)).finish())
    assert status["caches"][0]["bytes"] >= 10 * KIB
    words = [
        "trace",
        "-o",
        cluster.folder / "trace",
        cloud.word,
        "--",
        "wc",
        "-c",
        cloud.path / "a.tar",
    ]
    assert cluster.milkweed(*words).finish().startswith("10240")


def refusal(cluster, word, **env):
    node = cluster.node(word, ["echo", "started"], env=env)
    assert node.popen.wait(60) in (2, 125) and not node.stdout
    [line] = node.stderr.splitlines()
    return line


def test_mistakes_are_one_line(cluster, cloud, emulator):
    cloud.put({"a": b"x"})
    assert "no objects there" in refusal(cluster, f"{cloud.word}/typo")
    closed = emulator.variables(f"http://127.0.0.1:{free_port()}")
    assert "no answer from the server" in refusal(cluster, cloud.word, **closed)
    if emulator.SCHEME == "az":
        assert "there is no such" in refusal(cluster, cloud.word.replace("://", "://absent"))
        wrong = connection_string(cloud.proxy.url, "aHVudGVyMg==")
        line = refusal(cluster, cloud.word, AZURE_STORAGE_CONNECTION_STRING=wrong)
        assert "the key is wrong" in line and "aHVudGVyMg" not in line
        line = refusal(cluster, cloud.word, AZURE_STORAGE_CONNECTION_STRING="")
        assert "set AZURE_STORAGE_ACCOUNT" in line
    else:
        line = refusal(
            cluster, cloud.word, GOOGLE_SERVICE_ACCOUNT=str(cluster.folder / "absent.json")
        )
        assert "no credentials that work" in line
