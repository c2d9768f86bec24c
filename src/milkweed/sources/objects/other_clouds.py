"""Lists Google's and Azure's buckets. obstore finds the credentials, pages and retries."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any

from obstore.exceptions import BaseError
from obstore.store import AzureStore, GCSStore

from milkweed.base.threads import Workers
from milkweed.sources.objects.client import (
    ATTEMPTS,
    CONNECTIONS,
    FEW_KEYS,
    BucketError,
    Object,
    plain_etag,
    settle_variables,
    split_url,
    store_options,
)
from milkweed.sources.objects.google_accounts import account_settings

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import ObjectStore

FILE_VARIABLES = (
    "GOOGLE_APPLICATION_CREDENTIALS",
    "GOOGLE_SERVICE_ACCOUNT",
    "CLOUDSDK_CONFIG",
    "AZURE_FEDERATED_TOKEN_FILE",
)
MOST_DIRECTORIES = 4096  # that are listed each by itself
# obstore's name for each of the Azure command line's variables, and for each part of its
# connection string.
AZURE_NAMES = {
    "azure_storage_account": "account_name",
    "azure_storage_key": "account_key",
    "accountname": "account_name",
    "accountkey": "account_key",
    "sharedaccesssignature": "sas_key",
    "blobendpoint": "endpoint",
}
CAUSES = {
    "NoSuchBucket": "there is no such bucket",
    "ContainerNotFound": "there is no such container",
    "AccessDenied": "these credentials may not list it",
    "AuthorizationFailure": "the key is wrong, or may not be used from here",
    "AuthorizationPermissionMismatch": "these credentials lack the role Storage Blob Data Reader",
    "AuthenticationFailed": "the key or the signature is wrong, or has expired",
}
LOGINS = {
    "gs": "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS; "
    "for a public bucket, GOOGLE_SKIP_SIGNATURE=true",
    "az": "set AZURE_STORAGE_CONNECTION_STRING, or after `az login` AZURE_USE_AZURE_CLI=true; "
    "for a public container, AZURE_SKIP_SIGNATURE=true",
}


def _azure_settings() -> dict[str, Any]:
    parts = os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";")
    given = [*os.environ.items(), *(part.strip().partition("=")[::2] for part in parts)]
    said = {name.lower(): value for name, value in given}
    settings: dict[str, Any] = {ours: said[its] for its, ours in AZURE_NAMES.items() if its in said}
    if "endpointsuffix" in said and "account_name" in settings:
        settings.setdefault(
            "endpoint", f"https://{settings['account_name']}.blob.{said['endpointsuffix']}"
        )
    if "endpoint" in settings:  # with a signature, a connection string need not name the account
        settings.setdefault("account_name", "unnamed")
    return settings


def _google_settings(url: str) -> dict[str, Any]:
    if not (host := os.environ.get("STORAGE_EMULATOR_HOST")):
        return account_settings(url)
    base_url = host if "://" in host else f"http://{host}"
    return {"base_url": base_url, "skip_signature": True, **account_settings(url, signs=False)}


class CloudClient:
    caveat = None

    def __init__(self, url: str, attempts: int | None = None) -> None:
        self.url, self.attempts = url, ATTEMPTS
        self._bucket, self.prefix = split_url(url)
        self._retries = (attempts or ATTEMPTS) - 1
        settle_variables(("AZURE_", "GOOGLE_", "STORAGE_EMULATOR_"), FILE_VARIABLES)

    def open_store(self, accepts_gzip: bool, retries: int = 0) -> "ObjectStore":
        is_azure = self.url.startswith("az")
        settings = _azure_settings() if is_azure else _google_settings(self.url)
        by_variable = os.environ.get(
            "AZURE_STORAGE_ENDPOINT" if is_azure else "GOOGLE_BASE_URL", ""
        )
        endpoint = settings.get("endpoint") or settings.get("base_url") or by_variable
        with self._explaining():
            return (AzureStore if is_azure else GCSStore)(
                self._bucket,
                client_options=store_options(endpoint, accepts_gzip),
                retry_config={"max_retries": retries, "retry_timeout": timedelta(minutes=1)},
                **settings,
            )

    @cached_property
    def _store(self) -> "ObjectStore":
        return self.open_store(accepts_gzip=False, retries=self._retries)

    def _below(self, prefix: str, size: int) -> Iterator[list[Object]]:
        with self._explaining():
            for page in self._store.list(prefix, chunk_size=size):
                yield self._as_objects(page)

    def first_objects(self) -> Iterator[list[Object]]:
        return self._below(self.prefix, FEW_KEYS)

    def all_objects(self) -> Iterator[list[Object]]:
        """Yields all objects. Pages come one by one, so the top directories are listed side by side."""
        with self._explaining():
            top = self._store.list_with_delimiter(self.prefix)
        if len(top["common_prefixes"]) > MOST_DIRECTORIES:
            yield from self._below(self.prefix, 1000)
            return
        yield self._as_objects(top["objects"])

        def all_below(directory: str) -> list[Object]:
            marker = Object(f"{directory}/", 0, 0, "")  # it may hold nothing else
            return [marker, *(each for page in self._below(directory, 1000) for each in page)]

        with closing(Workers(CONNECTIONS)) as workers:
            listings = [workers.submit(all_below, each) for each in top["common_prefixes"]]
            while listings:
                yield listings.pop(0).result()

    def find(self, key: str) -> Object | None:
        with self._explaining():
            try:
                return _as_object(self._store.head(key))
            except FileNotFoundError:
                return None

    def _as_objects(self, page: "Sequence[ObjectMeta]") -> list[Object]:
        """Returns them without the prefix's own marker, whose slash obstore drops."""
        return [_as_object(each) for each in page if each["path"] + "/" != self.prefix]

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Turns obstore's errors, whose texts quote signed requests, into BucketError."""
        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            raise BucketError(f"{self.url}: {self._cause(error)}") from None

    def _cause(self, error: Exception) -> str:
        """Returns the cause in a user's words. obstore has one type for all failures of a listing."""
        text, login = str(error), LOGINS[self.url[:2]]
        if odd := re.search(r'Path "(.*?)" contained|segment "(.*?)"', text):
            return (
                f"it cannot be listed, since no file can be named as the key {odd[1] or odd[2]!r}"
            )
        if re.search("token request|TokenRequest|credential|service account", text, re.I):
            return f"no credentials that work were found: {login}"
        if "Account must be specified" in text or "MissingAccount" in text:
            return "no storage account is named: set AZURE_STORAGE_ACCOUNT"
        if code := re.search(r"<Code>(\w+)</Code>", text):
            return f"{CAUSES.get(code[1], 'the listing failed')} ({code[1]})"
        if status := re.search(r"status code: (\d{3})", text):
            advice = f": {login}" if status[1] in ("401", "403") else ""
            return f"the listing failed (HTTP {status[1]}){advice}"
        if re.search("error sending request|timed out", text):
            return "no answer from the server"
        return f"the settings or the server's answer cannot be used ({type(error).__name__})"


def _as_object(meta: "ObjectMeta") -> Object:
    modified = int(meta["last_modified"].timestamp())
    return Object(meta["path"], meta["size"], modified, plain_etag(meta["e_tag"] or ""))
