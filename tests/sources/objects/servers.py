"""Real S3 servers on loopback."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cached_property

import botocore.session
from botocore.config import Config

ROLE = "arn:aws:iam::0:role/reader"


def free_ports(count):
    with ExitStack() as stack:
        bound = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in bound]


def free_port():
    return free_ports(1)[0]


def aws_variables(endpoint, **more):
    """Variables under which a client finds nothing but what is given here."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        **more,
    }


class Server:
    def __init__(self, region, certificates):
        self.port, self.region = free_port(), region
        self.url = f"http{'s' * bool(certificates)}://127.0.0.1:{self.port}"
        self.key, self.secret = "milkweed", secrets.token_hex(16)
        self.keys = {"AWS_ACCESS_KEY_ID": self.key, "AWS_SECRET_ACCESS_KEY": self.secret}

    def upload(self, folder, bucket, prefix=""):
        files = [path for path in folder.rglob("*") if path.is_file()]
        self.put(bucket, {f"{prefix}{p.relative_to(folder)}": p.read_bytes() for p in files})


class RealServer(Server):
    """A subclass names its program, the variable that may hold its path, and its command."""

    def __init__(self, folder, region="us-east-1", certificates=None):
        super().__init__(region, certificates)
        self._trust = str(certificates / "public.crt") if certificates else None
        (folder / "data").mkdir(parents=True)
        words, variables = self._command(folder, certificates)
        with open(folder / "log", "wb") as log:
            self._process = subprocess.Popen(
                [self.find(), *words],
                env={"PATH": os.environ["PATH"], "HOME": str(folder), **variables},
                cwd=folder,
                stdout=log,
                stderr=log,
            )
        deadline = time.monotonic() + 90
        while not self._stores():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.close()
                raise RuntimeError(f"it did not start: {(folder / 'log').read_text()[-3000:]}")
            time.sleep(0.1)

    @classmethod
    def find(cls):
        return shutil.which(os.environ.get(cls.VARIABLE) or cls.PROGRAM)

    @classmethod
    def how_to_get_it(cls):
        name = cls.__name__
        return f"needs {name} on PATH or in ${cls.VARIABLE}: see scripts/install-{name.lower()}"

    def _stores(self):
        with suppress(Exception):
            self.put("first", {"key": b"x" * 9999})
            return True

    @cached_property
    def s3(self):
        return self._client("s3")

    def _client(self, service):
        config = Config(max_pool_connections=16, retries={"max_attempts": 0}, proxies={})
        return botocore.session.get_session().create_client(
            service,
            self.region,
            endpoint_url=self.url,
            aws_access_key_id=self.key,
            aws_secret_access_key=self.secret,
            verify=self._trust,
            config=config,
        )

    def put(self, bucket, objects):
        """Takes a dictionary of contents by key."""
        errors = self.s3.exceptions
        with suppress(errors.BucketAlreadyOwnedByYou, errors.BucketAlreadyExists):
            self.s3.create_bucket(Bucket=bucket)
        with ThreadPoolExecutor(8) as threads:
            list(
                threads.map(
                    lambda k: self.s3.put_object(Bucket=bucket, Key=k, Body=objects[k]), objects
                )
            )

    def delete(self, bucket, key):
        self.s3.delete_object(Bucket=bucket, Key=key)

    def make_public(self, bucket):
        resources = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
        policy = _allow(["s3:GetObject", "s3:ListBucket"], Principal="*", Resource=resources)
        self.s3.put_bucket_policy(Bucket=bucket, Policy=json.dumps(policy))

    def temporary_keys(self):
        return self._client("sts").assume_role(RoleArn=ROLE, RoleSessionName="test")["Credentials"]

    def close(self):
        self._process.kill()
        self._process.wait()


def _allow(actions, **more):
    return {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": actions, **more}]}


class Minio(RealServer):
    PROGRAM, VARIABLE = "minio", "MINIO"

    def _command(self, folder, certificates):
        words = ["server", "--quiet", "--address", f"127.0.0.1:{self.port}"]
        words += ["--certs-dir", certificates] if certificates else []
        return [*words, folder / "data"], {
            "MINIO_ROOT_USER": self.key,
            "MINIO_ROOT_PASSWORD": self.secret,
            "MINIO_SITE_REGION": self.region,
            "MINIO_SCANNER_SPEED": "slowest",
            **dict.fromkeys(["MINIO_UPDATE", "MINIO_CALLHOME_ENABLE", "MINIO_BROWSER"], "off"),
        }


class SeaweedFS(RealServer):
    PROGRAM, VARIABLE = "weed", "SEAWEEDFS"

    def _command(self, folder, certificates):
        keys = [{"accessKey": self.key, "secretKey": self.secret}]
        users = {"identities": [{"name": "tests", "credentials": keys, "actions": ["Admin"]}]}
        trust = _allow(["sts:AssumeRole"], Principal="*")
        roles = {
            "sts": {
                "tokenDuration": "1h",
                "maxSessionLength": "1h",
                "issuer": "tests",
                "signingKey": secrets.token_hex(16),
            },
            "policies": [{"name": "all", "document": _allow(["s3:*"], Resource=["*"])}],
            "roles": [
                {
                    "roleName": "reader",
                    "roleArn": ROLE,
                    "trustPolicy": trust,
                    "attachedPolicies": ["all"],
                }
            ],
        }
        (folder / "users.json").write_text(json.dumps(users))
        (folder / "roles.json").write_text(json.dumps(roles))
        parts = ["master", "volume", "filer"]
        ports = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")] + [
            "s3.port.grpc"
        ]
        spare = [port for port in free_ports(len(ports) + 1) if port != self.port]
        options = dict(zip(ports, spare, strict=False)) | {
            "dir": "data",
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "volume.max": 10_000,  # each bucket takes some
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.port": self.port,
            "s3.port.iceberg": 0,
            "s3.localSocket": "s3.sock",
            "s3.config": "users.json",
            "s3.iam.config": "roles.json",
        }
        if certificates:
            options["s3.cert.file"] = certificates / "public.crt"
            options["s3.key.file"] = certificates / "private.key"
        return ["server", *(f"-{name}={value}" for name, value in options.items())], {}
