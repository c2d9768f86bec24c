import errno
import json
import os
import sys
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
import trustme
from sources.objects.proxy import Answer
from sources.objects.servers import free_port
from testbed import close_all


@pytest.fixture
def no_keys(bucket, server, monkeypatch):
    for name in server.keys:
        monkeypatch.delenv(name)


def cat(cluster, bucket, **options):
    return cluster.node(bucket.word, ["cat", bucket.path / "file"], **options)


def profile(name, key, secret):
    return f"[{name}]\naws_access_key_id = {key}\naws_secret_access_key = {secret}\n"


def test_a_profile_gives_keys_and_endpoint(bucket, server, cluster, no_keys, tmp_path):
    bucket.put({"file": b"content"})
    config = tmp_path / "config"
    config.write_text(
        profile("profile lab", server.key, server.secret) + f"endpoint_url = {server.url}"
    )
    variables = {"AWS_CONFIG_FILE": str(config), "AWS_PROFILE": "lab", "AWS_ENDPOINT_URL": ""}
    assert cat(cluster, bucket, env=variables).finish() == "content"


def test_the_endpoint_for_s3_overrules_the_general_one(bucket, server, cluster):
    bucket.put({"file": b"content"})
    nowhere = f"http://127.0.0.1:{free_port()}"
    variables = {"AWS_ENDPOINT_URL_S3": server.url, "AWS_ENDPOINT_URL": nowhere}
    assert cat(cluster, bucket, env=variables).finish() == "content"


def test_a_public_bucket_needs_no_keys(bucket, server, proxy, cluster, no_keys):
    bucket.put({"file": b"content"})
    server.make_public(bucket.name)
    assert cat(cluster, bucket).finish() == "content"
    wrong_keys = {**server.keys, "AWS_SECRET_ACCESS_KEY": "wrong", "AWS_NO_SIGN_REQUEST": "true"}
    assert cat(cluster, bucket, node=1, env=wrong_keys).finish() == "content"
    assert not any(request.header("authorization") for request in proxy.requests)


def test_another_region_behind_a_private_authority(kind_of_server, bucket, cluster, tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    chain = issued.cert_chain_pems[0].bytes() + authority.cert_pem.bytes()
    (certificates := tmp_path / "certificates").mkdir()
    (certificates / "public.crt").write_bytes(chain)
    issued.private_key_pem.write_to_path(certificates / "private.key")
    with closing(kind_of_server(tmp_path / "server", "eu-west-3", certificates)) as server:
        server.put(bucket.name, {"set/file": b"content"})
        variables = {"AWS_ENDPOINT_URL": server.url, **server.keys}
        assert "no trusted TLS" in refusal_of(cat(cluster, bucket, env=variables), bucket)
        for node, name in enumerate(["AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE"]):
            trusting = variables | {name: "public.crt"}
            reading = cat(cluster, bucket, node=node, env=trusting, cwd=certificates)
            assert reading.finish() == "content"


def test_expiring_credentials_are_renewed(bucket, server, proxy, reader, no_keys, tmp_path):
    bucket.put({"a/1": b"1", "b/2": b"2"})
    current, config = tmp_path / "current.json", tmp_path / "config"
    config.write_text(f"[default]\ncredential_process = cat {current}\n")

    def issue():
        issued = server.temporary_keys()
        expiry = (datetime.now(UTC) + timedelta(minutes=1)).isoformat()
        current.write_text(json.dumps({**issued, "Version": 1, "Expiration": expiry}))
        return issued["SessionToken"]

    first = issue()
    puppet = reader(env={"AWS_CONFIG_FILE": str(config)})
    assert puppet("read('a/1')") == "1"
    second, expired = issue(), Answer.error(400, "ExpiredToken")
    proxy.fault = lambda r: expired if r.header("x-amz-security-token") == first else None
    assert puppet("read('b/2')") == "2"
    assert proxy.downloads()[-1].header("x-amz-security-token") == second
    close_all([puppet])


def test_keys_replaced_in_the_file_are_picked_up(bucket, server, proxy, reader, no_keys, tmp_path):
    bucket.put({"a/1": b"1", "b/2": b"2"})
    old, file = server.temporary_keys(), tmp_path / "credentials"
    text = profile("default", old["AccessKeyId"], old["SecretAccessKey"])
    file.write_text(f"{text}aws_session_token = {old['SessionToken']}\n")
    puppet = reader(env={"AWS_SHARED_CREDENTIALS_FILE": str(file)})
    assert puppet("read('a/1')") == "1"
    file.write_text(profile("default", server.key, server.secret))
    expired = Answer.error(400, "ExpiredToken")
    proxy.fault = lambda request: expired if request.header("x-amz-security-token") else None
    assert puppet("read('b/2')") == "2"
    close_all([puppet])


def without_holes(path):
    """The catalog's file is vast, and nearly all of it holes."""
    parts, end = [], 0
    with open(path, "rb", buffering=0) as file:
        while True:
            try:
                start = file.seek(end, os.SEEK_DATA)
            except OSError as error:
                assert error.errno == errno.ENXIO
                return b"".join(parts)
            end = file.seek(start, os.SEEK_HOLE)
            parts.append(os.pread(file.fileno(), end - start, start))


def test_no_secret_is_written_anywhere(bucket, server, proxy, cluster, reader):
    bucket.put({"a/1": b"1", "b/2": b"2"})
    puppet = reader(options=["--trace", cluster.folder / "trace"])
    assert puppet("read('a/1')") == "1"
    # S3 quotes the request, with its session token, when a signature is wrong.
    quoting = Answer.error(403, "SignatureDoesNotMatch", f"<Request>{server.secret}</Request>")
    proxy.fault = lambda _: quoting
    assert puppet.errno("read('b/2')") == "EIO"
    files = [*puppet.process.session().rglob("*")]
    written = [without_holes(path) for path in files if path.is_file()]
    close_all([puppet])
    written += [path.read_bytes() for path in cluster.folder.rglob("*") if path.is_file()]
    everything = b"".join(written) + puppet.process.stderr.encode()
    assert b"SignatureDoesNotMatch" in everything
    assert server.secret.encode() not in everything


MISTAKES = {
    "there is no such bucket": ("s3://no-such-bucket", {}),
    "not a valid name": ("s3://no spaces/x", {}),
    "there are no objects there": ("{url}/typo", {}),
    "is neither zip nor tar": ("{url}/file", {}),
    "an empty part": ("{url}//x", {}),
    "the secret key is wrong": ("{url}", {"AWS_SECRET_ACCESS_KEY": "hunter2"}),
    "does not know the access key": ("{url}", {"AWS_ACCESS_KEY_ID": "nobody"}),
    "it is not public": ("{url}", {"AWS_NO_SIGN_REQUEST": "true"}),
    "profile (absent) could not be found": ("{url}", {"AWS_PROFILE": "absent"}),
    '"maybe" as boolean': ("{url}", {"AWS_REQUEST_PAYER": "maybe"}),
    "Invalid endpoint": ("{url}", {"AWS_ENDPOINT_URL": "nonsense"}),
    "no answer from": ("{url}", {"AWS_ENDPOINT_URL": "http://me:hunter2@127.0.0.1:{port}"}),
}


def refusal_of(node, bucket):
    assert node.popen.wait(60) in (2, 125)
    assert not node.stdout and not bucket.path.parent.exists()
    [line] = node.stderr.splitlines()
    return line


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_is_one_line_before_the_command_starts(bucket, cluster, cause):
    bucket.put({"file": b"content"})
    url, variables = MISTAKES[cause]
    variables = {name: value.format(port=free_port()) for name, value in variables.items()}
    word = f"{bucket.path}={url.format(url=bucket.url)}"
    line = refusal_of(cluster.node(word, ["echo", "started"], env=variables), bucket)
    assert cause in line and "hunter2" not in line


@pytest.mark.parametrize("answer", [Answer.error(403, "AccessDenied"), Answer.error(500, "Broken")])
def test_a_bucket_that_lists_but_cannot_be_read(bucket, proxy, cluster, answer):
    bucket.put({"a-marker": b"", "file": b"content"})
    proxy.fault = lambda request: None if request.is_listing else answer
    line = refusal_of(cat(cluster, bucket), bucket)
    assert f"listed, but not read: HTTP {answer.status}" in line and "'set/file'" in line


def test_one_locked_object_does_not_bar_the_others(bucket, proxy, cluster):
    bucket.put({"archived": b"x", "file": b"content"})
    locked = Answer.error(403, "InvalidObjectState")
    proxy.fault = lambda request: locked if request.target.endswith("archived") else None
    assert cat(cluster, bucket).finish() == "content"


def test_empty_variables_count_as_unset_but_reach_the_command(bucket, cluster):
    bucket.put({"file": b"content"})
    names = [
        *("PROFILE", "REGION", "DEFAULT_REGION", "SESSION_TOKEN", "CA_BUNDLE", "MAX_ATTEMPTS"),
        *("RETRY_MODE", "REQUEST_PAYER", "ALLOW_HTTP", "ENDPOINT_URL_S3", "USE_FIPS_ENDPOINT"),
    ]
    script = f'cat {bucket.path}/file; echo " ${{AWS_PROFILE+set}}"'
    node = cluster.node(bucket.word, ["sh", "-c", script], env={f"AWS_{n}": "" for n in names})
    assert node.finish() == "content set"


def test_an_endpoint_that_is_not_s3(bucket, proxy, cluster):
    proxy.fault = lambda _: Answer(200, b"<html>Welcome</html>")
    assert "does not answer as S3 does" in refusal_of(cat(cluster, bucket), bucket)


def test_a_missing_extra_is_named(bucket, cluster):
    without = "import sys; sys.modules['obstore'] = None; from milkweed.cli import main; main()"
    words = [sys.executable, "-c", without, "run", *cluster.options(), bucket.word, "--", "true"]
    assert "needs the s3 extra" in refusal_of(cluster.start(words), bucket)
