"""Finds a bucket as the AWS tools do, and asks it for pages of its listing.

botocore knows every place that credentials and endpoints come from, and takes any key as it is.
obstore, which is far cheaper per request, only downloads: it fails on a listing with odd keys.
"""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote_plus
from xml.etree import ElementTree

from botocore import UNSIGNED, exceptions
from botocore.config import Config
from obstore.exceptions import BaseError
from obstore.store import S3Store

from milkweed.sources.objects.aws_credentials import find_session, wants_anonymity
from milkweed.sources.objects.client import (
    ATTEMPTS,
    CONNECT_SECONDS,
    CONNECTIONS,
    FEW_KEYS,
    READ_SECONDS,
    BucketError,
    Object,
    plain_etag,
    settle_variables,
    split_url,
    store_options,
)
from milkweed.sources.objects.listing import Page, list_objects

if TYPE_CHECKING:
    from obstore.store import S3Credential

PAGE_SIZE = 1000
FILE_VARIABLES = (
    *("AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"),
    "AWS_WEB_IDENTITY_TOKEN_FILE",
)
CAUSES = {
    "NoSuchBucket": "there is no such bucket",
    "InvalidAccessKeyId": "the server does not know the access key",
    "SignatureDoesNotMatch": "the secret key is wrong",
    "ExpiredToken": "the credentials have expired",
    "AccessDenied": "these credentials may not list it",
}

# Its messages quote signed requests, and the output of credential helpers.
logging.getLogger("botocore").setLevel(logging.CRITICAL + 1)


class _NoTokenError(Exception):
    """A page is truncated, and does not say where the next begins."""


@dataclass(frozen=True)
class Address:
    """The place where the bucket answered, after any redirection."""

    url: str
    region: str


class _Credentials:
    """Lends botocore's credentials to obstore for a moment at a time, so that renewals show."""

    refresh_threshold = timedelta(0)

    def __init__(self, client: "S3Client") -> None:
        self._client = client

    def __call__(self) -> "S3Credential":
        current = self._client.credentials()
        return {
            "access_key_id": current.access_key,
            "secret_access_key": current.secret_key,
            "token": current.token,
            "expires_at": datetime.now(UTC) + timedelta(seconds=5),
        }


class S3Client:
    def __init__(self, url: str, attempts: int | None = None) -> None:
        self.url = url
        self.bucket, self.prefix = split_url(url)
        self.address: Address | None = None  # known after the first page
        try:
            settle_variables(("AWS_",), FILE_VARIABLES)
            session, self._credentials = find_session()
            self.attempts: int = session.get_config_variable("max_attempts") or ATTEMPTS
            bundle = session.get_config_variable("ca_bundle")
            self.ca_bundle: str | None = bundle or os.environ.get("REQUESTS_CA_BUNDLE")
            config = Config(
                signature_version=None if self._credentials else UNSIGNED,
                retries={"mode": "standard", "total_max_attempts": attempts or self.attempts},
                max_pool_connections=CONNECTIONS,
                connect_timeout=CONNECT_SECONDS,
                read_timeout=READ_SECONDS,
            )
            region = os.environ.get("AWS_REGION") or None  # botocore alone ignores this one
            self._s3 = session.create_client("s3", region_name=region, config=config)
        except (exceptions.BotoCoreError, exceptions.ClientError, ValueError, OSError) as error:
            raise self._failure(error) from None
        self._s3.meta.events.register("before-send.s3", self._note_address)
        self._s3.meta.events.register("before-parse.s3.ListObjectsV2", _parse_quickly)

    @property
    def is_anonymous(self) -> bool:
        return self._credentials is None

    @property
    def caveat(self) -> str | None:
        if not self.is_anonymous or wants_anonymity():
            return None
        return (
            f"no AWS credentials were found, so {self.url} is read anonymously: "
            "set AWS_NO_SIGN_REQUEST=true if you mean that"
        )

    def credentials(self) -> Any:
        """Returns the credentials, after renewing them if they are about to expire."""
        assert self._credentials
        try:
            return self._credentials.get_frozen_credentials()
        except Exception as error:  # each provider has its own
            raise BucketError(f"cannot renew the credentials ({type(error).__name__})") from None

    def page(
        self,
        prefix: str,
        *,
        recursive: bool = True,
        after: str = "",
        token: str | None = None,
        size: int = PAGE_SIZE,
    ) -> Page:
        optional = {"Delimiter": "" if recursive else "/", "StartAfter": "" if token else after}
        optional["ContinuationToken"] = token or ""
        try:
            reply = self._s3.list_objects_v2(
                Bucket=self.bucket,
                Prefix=prefix,
                MaxKeys=size,
                **{name: value for name, value in optional.items() if value},
            )
        except Exception as error:  # credential providers and urllib3 add their own
            raise self._failure(error) from None
        if "page" not in reply:
            raise BucketError(f"{self.url}: {self._endpoint()} does not answer as S3 does")
        page: Page = reply["page"]
        if token and page.token == token:
            raise BucketError(f"{self.url}: {self._endpoint()} gives the same page again and again")
        return page

    def pages(
        self, prefix: str, *, recursive: bool = True, size: int = PAGE_SIZE
    ) -> Iterator[Page]:
        yield (page := self.page(prefix, recursive=recursive, size=size))
        while page.token:
            yield (page := self.page(prefix, recursive=recursive, token=page.token, size=size))

    def find(self, key: str) -> Object | None:
        """Returns the object with that key, which need not come first among those that begin so."""
        pages = self.pages(key, recursive=False, size=FEW_KEYS)
        return next((each for page in pages for each in page.objects if each.key == key), None)

    def all_objects(self) -> Iterator[list[Object]]:
        return list_objects(self)

    def first_objects(self) -> Iterator[list[Object]]:
        return (page.objects for page in self.pages(self.prefix, size=FEW_KEYS))

    def open_store(self, accepts_gzip: bool) -> S3Store:
        if not self.address:
            self.page(self.prefix, size=1)  # which follows any redirection to the bucket's region
        assert self.address
        options = store_options(self.address.url, accepts_gzip)
        try:
            if self.ca_bundle:
                options["root_certificate"] = Path(self.ca_bundle).read_bytes()
            return S3Store(
                self.bucket,
                endpoint=self.address.url,
                aws_endpoint_url_s3=self.address.url,  # or else the variable of this name would win
                virtual_hosted_style_request=True,  # which only means that the URL names the bucket
                region=self.address.region,
                skip_signature=self.is_anonymous,
                credential_provider=None if self.is_anonymous else _Credentials(self),
                client_options=options,
                retry_config={"max_retries": 0},
            )
        except OSError as error:
            raise BucketError(
                f"{self.url}: cannot read {self.ca_bundle}: {error.strerror}"
            ) from None
        except (BaseError, ValueError) as error:
            value = re.search(r'failed to parse ("\w{0,20}" as \w+)', str(error))
            cause = f"an AWS variable has {value[1]}" if value else type(error).__name__
            raise BucketError(f"{self.url}: the AWS settings cannot be used ({cause})") from None

    def _note_address(self, request: Any, **_: Any) -> None:
        scope = re.search(rb"/\d{8}/([^/]+)/s3", request.headers.get("Authorization", b""))
        region = scope[1].decode() if scope else "us-east-1"
        self.address = Address(request.url.partition("?")[0].rstrip("/"), region)

    def _endpoint(self) -> str:
        return _without_passwords(self._s3.meta.endpoint_url)

    def _failure(self, error: Exception) -> BucketError:
        return BucketError(f"{self.url}: {self._cause(error)}")

    def _cause(self, error: Exception) -> str:
        match error:
            case exceptions.ClientError():
                code = error.response.get("Error", {}).get("Code") or "no code"
                if error.operation_name != "ListObjectsV2":
                    return f"cannot get credentials: {error.operation_name} failed ({code})"
                if code == "AccessDenied" and self.is_anonymous:
                    return "it is not public, and no AWS credentials are in use (AccessDenied)"
                return f"{CAUSES.get(code, 'the listing failed')} ({code} from {self._endpoint()})"
            case _NoTokenError():
                return (
                    f"{self._endpoint()} does not page as ListObjectsV2 does: "
                    "a truncated page has no continuation token"
                )
            case exceptions.CredentialRetrievalError():
                return f"cannot get credentials from {error.kwargs['provider']}"
            case exceptions.SSLError():
                return f"no trusted TLS connection to {self._endpoint()}; see AWS_CA_BUNDLE"
            case exceptions.ConnectionError() | exceptions.HTTPClientError():
                return f"no answer from {self._endpoint()}; see AWS_ENDPOINT_URL"
            case exceptions.ParamValidationError():
                return "that is not a valid name for a bucket"
            case exceptions.BotoCoreError():
                return _without_passwords(str(error).splitlines()[0])
            case ValueError() if str(error).startswith("Invalid endpoint"):
                return f"{_without_passwords(str(error))}; see AWS_ENDPOINT_URL"
            case OSError() if error.strerror:
                return f"cannot load the AWS settings: {error.strerror}"
        return f"the AWS settings or the server's answer cannot be used ({type(error).__name__})"


def _without_passwords(text: str) -> str:
    return re.sub(r"//[^/\s]*@", "//", text)


def _parse_quickly(
    response_dict: dict[str, Any], customized_response_dict: dict[str, Any], **_: Any
) -> None:
    """Parses a page in place of botocore, whose general parser would take most of a listing's time."""
    if response_dict["status_code"] != 200:
        return
    try:
        root = ElementTree.fromstring(response_dict["body"])
    except ElementTree.ParseError:
        return
    space, brace, tag = root.tag.rpartition("}")
    if tag == "ListBucketResult":
        customized_response_dict["page"] = _as_page(root, space + brace)
        response_dict["body"] = b"<ListBucketResult/>"


def _as_page(root: ElementTree.Element, space: str) -> Page:
    def text(element: ElementTree.Element, tag: str) -> str:
        return element.findtext(space + tag) or ""

    decode = unquote_plus if text(root, "EncodingType") == "url" else str
    objects = [
        Object(
            decode(text(each, "Key")),
            int(text(each, "Size")),
            int(datetime.fromisoformat(text(each, "LastModified")).timestamp()),
            plain_etag(text(each, "ETag")),
        )
        for each in root.iter(space + "Contents")
    ]
    prefixes = [decode(text(each, "Prefix")) for each in root.iter(space + "CommonPrefixes")]
    is_truncated = text(root, "IsTruncated").strip().lower() == "true"
    token = text(root, "NextContinuationToken")
    if is_truncated and not token:
        raise _NoTokenError
    return Page(objects, prefixes, token if is_truncated else None)
