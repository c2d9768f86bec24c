"""Credentials that come from a service. All of those here are imitations on loopback."""

import json
import ssl
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

import pytest
import trustme
from testbed import free_port


@pytest.fixture
def service(monkeypatch, request, tmp_path):
    """Answers each request with what its `answer(path, headers, body)` gives: a status and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            status, said = server.answer(self.path, self.headers, body)
            content = (said if isinstance(said, str) else json.dumps(said)).encode()
            with suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)

        do_PUT = do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        if "google" in request.fixturenames:  # google-auth impersonates only by TLS
            authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert("127.0.0.1").configure_cert(context)
            authority.cert_pem.write_to_path(tmp_path / "authority")
            monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "authority"))
            server.socket = context.wrap_socket(server.socket, server_side=True)
            server.url = server.url.replace("http", "https")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        # Whatever else a library tries to reach, it finds a closed port on this machine.
        for name in ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def in_an_hour():
    return (datetime.now(UTC) + timedelta(hours=1)).strftime("%Y-%m-%dT%H:%M:%SZ")


def cat(cluster, word, bucket, env):
    return cluster.node(word, ["cat", bucket.path / "file"], env=env)


@pytest.fixture
def instance(service, bucket, server, monkeypatch):
    """The variables of a machine whose only credentials are its role's, and a public bucket."""
    bucket.put({"file": b"content"})
    server.make_public(bucket.name)
    for name in server.keys:
        monkeypatch.delenv(name)
    return {"AWS_EC2_METADATA_DISABLED": "false", "AWS_EC2_METADATA_SERVICE_ENDPOINT": service.url}


@pytest.mark.parametrize("trouble", ["slow", "throttling"])
def test_a_busy_metadata_service_does_not_make_a_job_anonymous(
    cluster, bucket, server, proxy, service, instance, trouble
):
    keys, sessions = server.temporary_keys(), []

    def answer(path, headers, _body):
        if path.endswith("/api/token"):
            sessions.append(path)
            time.sleep(1.3 * (trouble == "slow"))
            return (429, "") if trouble == "throttling" and len(sessions) % 3 else (200, "pass")
        if headers["x-aws-ec2-metadata-token"] != "pass":
            return 401, ""
        if path.endswith("/security-credentials/"):
            return 200, "role"
        return 200, {**keys, "Token": keys["SessionToken"], "Expiration": in_an_hour()}

    service.answer = answer
    node = cat(cluster, bucket.word, bucket, instance)
    assert node.finish() == "content" and "anonymous" not in node.stderr
    assert {request.header("x-amz-security-token") for request in proxy.requests} == {
        keys["SessionToken"]
    }


@pytest.mark.parametrize("is_meant", [False, True])
def test_a_job_without_credentials_says_that_it_is_anonymous(cluster, bucket, instance, is_meant):
    instance["AWS_EC2_METADATA_SERVICE_ENDPOINT"] = f"http://127.0.0.1:{free_port()}"
    node = cat(cluster, bucket.word, bucket, instance | {"AWS_NO_SIGN_REQUEST": str(is_meant)})
    assert node.finish() == "content"
    assert node.stderr.count("is read anonymously") == (not is_meant)


def google_tokens(path, headers, body):
    """Each step gives its token only for the one before."""
    if path.endswith(":generateAccessToken"):
        if headers["Authorization"] in ("Bearer federated", "Bearer user"):
            return 200, {"accessToken": "impersonated", "expireTime": in_an_hour()}
    elif (form := parse_qs(body)).get("subject_token") == ["from-the-cluster"]:
        return 200, {"access_token": "federated", "expires_in": 3600}
    elif form.get("refresh_token") == ["from-a-login"]:
        return 200, {"access_token": "user", "expires_in": 3600}
    return 400, {"error": "invalid_grant", "error_description": body}


def google_account(kind, url, folder):
    (folder / "subject").write_text("from-the-cluster")
    pool = "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/p/providers/q"
    federated = {
        "type": "external_account",
        "audience": pool,
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{url}/v1/token",
        "credential_source": {"file": str(folder / "subject")},
    }
    person = {
        "type": "external_account_authorized_user",
        "audience": "//iam.googleapis.com/locations/global/workforcePools/p/providers/q",
        "token_url": f"{url}/v1/oauthtoken",
        **{"refresh_token": "from-a-login", "client_id": "id", "client_secret": "secret"},
    }
    target = f"{url}/v1/projects/-/serviceAccounts/reader@lab.example:generateAccessToken"
    acting = {"service_account_impersonation_url": target}
    return {
        "workload": federated,
        "workload as an account": federated | acting,
        "person": person,
        "person as an account": {
            "type": "impersonated_service_account",
            "source_credentials": person,
            **acting,
        },
    }[kind]


@pytest.fixture
def google(cluster, bucket, server, proxy, service):
    """Starts a job with an account of some kind. A public S3 bucket stands in for Google's."""
    bucket.put({"file": b"content"})
    server.make_public(bucket.name)
    proxy.rewrite = lambda head: head.replace(b"\r\nauthorization:", b"\r\nx-was:")
    service.answer = google_tokens

    def start(kind, is_named=True, **more):
        path = cluster.folder / "home/.config/gcloud/application_default_credentials.json"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(google_account(kind, service.url, cluster.folder)))
        env = {"GOOGLE_BASE_URL": proxy.url, "CLOUDSDK_CONFIG": "", **more}
        env |= dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_IP"], f"127.0.0.1:{free_port()}")
        env["GOOGLE_APPLICATION_CREDENTIALS"] = str(path) * is_named
        return cat(cluster, bucket.word.replace("s3://", "gs://"), bucket, env)

    return start


@pytest.mark.simple_server
@pytest.mark.parametrize(
    ("kind", "is_named", "token"),
    [
        ("workload", True, "federated"),
        ("workload as an account", True, "impersonated"),
        ("person", False, "user"),
        ("person as an account", False, "impersonated"),
    ],
)
def test_federated_and_impersonated_google_accounts(google, proxy, kind, is_named, token):
    assert google(kind, is_named).finish() == "content"
    assert {request.header("authorization") for request in proxy.requests} == {f"Bearer {token}"}


@pytest.mark.simple_server
def test_such_an_account_does_not_bar_a_public_bucket(google, proxy, service):
    service.answer = lambda *_: (500, "")
    assert google("workload", GOOGLE_SKIP_SIGNATURE="true").finish() == "content"
    assert not any(request.header("authorization") for request in proxy.requests)


@pytest.mark.simple_server
def test_a_refused_exchange_is_one_line_without_the_token(google, proxy, service):
    service.answer = lambda _path, _headers, body: (
        400,
        {"error": "invalid_grant", "error_description": body},
    )
    node = google("workload")
    assert node.popen.wait(60) in (2, 125) and not proxy.requests
    [line] = node.stderr.splitlines()
    assert "no credentials that work" in line and "from-the-cluster" not in line
