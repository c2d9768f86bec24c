"""A small S3 server in the test's own process.

It stands in where no real one is installed. It also takes keys that they refuse, and a test can give
it another store's quirk by replacing `order` or `edit`.
"""

import hashlib
import hmac
import re
import secrets
import ssl
import threading
import time
from bisect import bisect_right
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, quote_plus, unquote
from xml.sax.saxutils import escape

from sources.objects.servers import Server


class Stored(NamedTuple):
    content: bytes
    etag: str
    modified: int


class Reply(NamedTuple):
    status: int
    headers: dict
    body: bytes

    @classmethod
    def error(cls, status, code):
        return cls(status, {}, f"<Error><Code>{code}</Code></Error>".encode())

    def with_headers(self, **changes):
        """None removes one."""
        headers = self.headers | {name.replace("_", "-"): value for name, value in changes.items()}
        return self._replace(headers={name: value for name, value in headers.items() if value})


class SimpleServer(Server):
    def __init__(self, folder=None, region="us-east-1", certificates=None):
        super().__init__(region, certificates)
        self.order = str.encode  # what a key sorts by
        self.edit = lambda asked, reply: reply  # given the headers of each request for an object
        self.buckets, self._public, self._sorted = {}, set(), {}
        self._secrets = {self.key: self.secret}
        self._http = _Http(("127.0.0.1", self.port), _Handler)
        self._http.answer = self._answer
        if certificates:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificates / "public.crt", certificates / "private.key")
            self._http.socket = context.wrap_socket(self._http.socket, server_side=True)
        threading.Thread(target=self._http.serve_forever, args=[0.02], daemon=True).start()

    def put(self, bucket, objects):
        self.buckets.setdefault(bucket, {}).update(
            (key, Stored(content, hashlib.md5(content).hexdigest(), int(time.time())))
            for key, content in objects.items()
        )
        self._sorted.clear()

    def delete(self, bucket, key):
        del self.buckets[bucket][key]
        self._sorted.clear()

    def make_public(self, bucket):
        self._public.add(bucket)

    def temporary_keys(self):
        key, secret, token = (secrets.token_hex(10) for _ in range(3))
        self._secrets[key] = secret
        return {"AccessKeyId": key, "SecretAccessKey": secret, "SessionToken": token}

    def close(self):
        self._http.shutdown()
        self._http.server_close()

    def _answer(self, target, asked):
        path, _, query = target.partition("?")
        query = dict(parse_qsl(query, keep_blank_values=True))
        bucket, _, key = unquote(path)[1:].partition("/")
        if refusal := self._refusal(bucket, path, query, asked):
            return Reply.error(403, refusal)
        if bucket not in self.buckets:
            return Reply.error(404, "NoSuchBucket")
        if not key:
            return Reply(200, {}, self._list(bucket, query).encode())
        return self.edit(asked, _get(self.buckets[bucket].get(key), asked))

    def _refusal(self, bucket, path, query, asked):
        if not asked["Authorization"]:
            return None if bucket in self._public else "AccessDenied"
        form = r"Credential=(\w+)/(\S+?), ?SignedHeaders=(\S+?), ?Signature=(\w+)"
        key, scope, signed, signature = re.search(form, asked["Authorization"]).groups()
        if key not in self._secrets:
            return "InvalidAccessKeyId"
        request = [
            *("GET", path, "&".join(f"{name}={quote(query[name], '')}" for name in sorted(query))),
            *(f"{name}:{asked[name]}" for name in signed.split(";")),
            *("", signed, asked["x-amz-content-sha256"]),
        ]
        digest = hashlib.sha256("\n".join(request).encode()).hexdigest()
        expected = f"AWS4{self._secrets[key]}".encode()
        for part in [
            *scope.split("/"),
            f"AWS4-HMAC-SHA256\n{asked['x-amz-date']}\n{scope}\n{digest}",
        ]:
            expected = hmac.digest(expected, part.encode(), "sha256")
        return None if expected.hex() == signature else "SignatureDoesNotMatch"

    def _list(self, bucket, query):
        objects, prefix = self.buckets[bucket], query.get("prefix", "")
        names = self._names(bucket, prefix, "delimiter" in query)
        after = bytes.fromhex(query.get("continuation-token", "")).decode()
        after = after or query.get("start-after")
        first = bisect_right(names, self.order(after), key=self.order) if after else 0
        page = names[first : first + int(query.get("max-keys", 1000))]
        spell = quote_plus if "encoding-type" in query else escape
        parts = ["<EncodingType>url</EncodingType>"] * (spell is quote_plus)
        if first + len(page) < len(names):
            token = f"<NextContinuationToken>{page[-1].encode().hex()}</NextContinuationToken>"
            parts += ["<IsTruncated>true</IsTruncated>", token]
        for name in page:
            if "delimiter" in query and "/" in name[len(prefix) :]:
                parts.append(f"<CommonPrefixes><Prefix>{spell(name)}</Prefix></CommonPrefixes>")
                continue
            content, etag, modified = objects[name]
            date = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(modified))
            parts.append(
                f"<Contents><Key>{spell(name)}</Key><Size>{len(content)}</Size>"
                f"<ETag>{etag}</ETag><LastModified>{date}</LastModified></Contents>"
            )
        return f"<ListBucketResult>{''.join(parts)}</ListBucketResult>"

    def _names(self, bucket, prefix, is_folded):
        def name(key):
            head, slash, _ = key[len(prefix) :].partition("/")
            return prefix + head + slash if is_folded else key

        if (known := (bucket, prefix, is_folded, self.order)) not in self._sorted:
            names = {name(key) for key in list(self.buckets[bucket]) if key.startswith(prefix)}
            self._sorted[known] = sorted(names, key=self.order)
        return self._sorted[known]


def _get(stored, asked):
    if not stored:
        return Reply.error(404, "NoSuchKey")
    content, etag, modified = stored
    if asked["If-Match"] not in (None, f'"{etag}"'):
        return Reply.error(412, "PreconditionFailed")
    headers = {"ETag": f'"{etag}"', "Last-Modified": formatdate(modified, usegmt=True)}
    if not asked["Range"]:
        return Reply(200, headers, content)
    first, last = map(int, re.findall(r"\d+", asked["Range"]))
    if not (part := content[first : last + 1]):
        return Reply.error(416, "InvalidRange")
    headers["Content-Range"] = f"bytes {first}-{first + len(part) - 1}/{len(content)}"
    return Reply(206, headers, part)


class _Http(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, *_):
        """Clients hang up on answers that they do not want."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        status, headers, body = self.server.answer(self.path, self.headers)
        self.send_response_only(status)
        if "Transfer-Encoding" in headers:
            body = b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
        else:
            self.send_header("Content-Length", len(body))
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
