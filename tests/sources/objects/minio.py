"""A real MinIO server on loopback."""

import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import botocore.session
from botocore.config import Config

HOW_TO_GET_IT = "needs MinIO on PATH or in $MINIO; scripts/install-minio installs it"
OFFLINE = {"MINIO_UPDATE": "off", "MINIO_CALLHOME_ENABLE": "off", "MINIO_BROWSER": "off"}
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def find_minio():
    return shutil.which(os.environ.get("MINIO", "minio"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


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


class Minio:
    def __init__(self, folder, region="us-east-1", certificates=None):
        self.port, self.region = free_port(), region
        self.url = f"http{'s' * bool(certificates)}://127.0.0.1:{self.port}"
        self.key, self.secret = "milkweed", secrets.token_hex(16)
        self.keys = {"AWS_ACCESS_KEY_ID": self.key, "AWS_SECRET_ACCESS_KEY": self.secret}
        folder.mkdir(parents=True, exist_ok=True)
        variables = {
            "MINIO_ROOT_USER": self.key,
            "MINIO_ROOT_PASSWORD": self.secret,
            "MINIO_SITE_REGION": region,
            "MINIO_PROMETHEUS_AUTH_TYPE": "public",
            "MINIO_SCANNER_SPEED": "slowest",
            "HOME": str(folder),
        }
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("MINIO")}
        words = ["server", "--quiet", "--address", f"127.0.0.1:{self.port}"]
        words += ["--certs-dir", certificates] if certificates else []
        with open(folder / "log", "wb") as log:
            self._process = subprocess.Popen(
                [find_minio(), *words, folder / "data"],
                env=inherited | OFFLINE | variables,
                stdout=log,
                stderr=log,
            )
        self._trust = str(certificates / "public.crt") if certificates else None
        self.s3 = self.client("s3")
        deadline = time.monotonic() + 60
        while not self._answers():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.close()
                raise RuntimeError(f"MinIO did not start: {(folder / 'log').read_text()}")
            time.sleep(0.1)

    def _answers(self):
        with suppress(Exception):
            return self.s3.list_buckets()

    def client(self, service):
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
        with suppress(self.s3.exceptions.BucketAlreadyOwnedByYou):
            self.s3.create_bucket(Bucket=bucket)
        with ThreadPoolExecutor(8) as threads:
            list(
                threads.map(
                    lambda k: self.s3.put_object(Bucket=bucket, Key=k, Body=objects[k]), objects
                )
            )

    def upload(self, folder, bucket, prefix=""):
        files = [path for path in folder.rglob("*") if path.is_file()]
        self.put(bucket, {f"{prefix}{p.relative_to(folder)}": p.read_bytes() for p in files})

    def make_public(self, bucket):
        statement = {
            "Effect": "Allow",
            "Principal": "*",
            "Action": ["s3:GetObject", "s3:ListBucket"],
            "Resource": [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"],
        }
        policy = {"Version": "2012-10-17", "Statement": [statement]}
        self.s3.put_bucket_policy(Bucket=bucket, Policy=json.dumps(policy))

    def requests(self, name="GetObject"):
        """The server's own count, since it started."""
        text = _direct.open(f"{self.url}/minio/metrics/v3/api/requests").read().decode()
        count = re.search(rf'^minio_api_requests_total{{name="{name}".*}} (\S+)', text, re.M)
        return round(float(count[1])) if count else 0

    def close(self):
        self._process.kill()
        self._process.wait()
