"""Gets tokens for the Google accounts that obstore does not know: federated and impersonated ones."""

import json
import os
import threading
from contextlib import suppress
from datetime import UTC, timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from milkweed.errors import missing_extra
from milkweed.sources.objects.client import READ_SECONDS, BucketError

if TYPE_CHECKING:
    from obstore.store import GCSCredential

KNOWN_TO_OBSTORE = ("service_account", "authorized_user")
# They name an account for obstore, or none, and so come before the default file.
OVERRULING = ("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_BEARER_TOKEN")
TRUE = ("1", "true", "on", "yes", "y")
SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
# Without an account of its own, obstore reads the default file, and fails on it.
NO_ACCOUNT = json.dumps(
    {"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": True}
)


def account_settings(url: str, signs: bool = True) -> dict[str, Any]:
    """Returns settings for GCSStore, which are empty if obstore can find the credentials by itself."""
    if any(name.startswith(OVERRULING) for name in os.environ) or not (account := _default()):
        return {}
    if account.get("type") in KNOWN_TO_OBSTORE:
        return {}
    if not signs or os.environ.get("GOOGLE_SKIP_SIGNATURE", "").lower() in TRUE:
        return {"service_account_key": NO_ACCOUNT}
    return {"service_account_key": NO_ACCOUNT, "credential_provider": _Tokens(url, account)}


def _default() -> dict[str, Any] | None:
    """Returns the application default credentials. obstore says what is wrong with their file."""
    folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    usual = os.path.join(folder, "application_default_credentials.json")
    with suppress(OSError, ValueError):
        found = json.loads(
            Path(os.environ.get("GOOGLE_APPLICATION_CREDENTIALS", usual)).read_bytes()
        )
        return found if isinstance(found, dict) else None
    return None


class _Tokens:
    """Lends google-auth's token to obstore, which asks again shortly before it expires."""

    refresh_threshold = timedelta(minutes=1)

    def __init__(self, url: str, account: dict[str, Any]) -> None:
        try:
            import google.auth
            from google.auth.credentials import with_scopes_if_required
            from google.auth.transport.requests import Request
        except ImportError:
            raise BucketError(missing_extra(url, "gcs")) from None
        try:
            # With scopes, loading would also ask a server for the project, which we do not need.
            unscoped, _ = google.auth.load_credentials_from_dict(account)
            self._credentials = with_scopes_if_required(unscoped, SCOPES)
        except Exception as error:  # each kind has its own
            cause = f"the Google credentials' file cannot be used ({type(error).__name__})"
            raise BucketError(f"{url}: {cause}") from None
        self._request, self._lock = partial(Request(), timeout=READ_SECONDS), threading.Lock()

    def __call__(self) -> "GCSCredential":
        with self._lock:
            try:
                if not self._credentials.valid:
                    self._credentials.refresh(self._request)
            except Exception as error:  # its text may quote a token
                raise BucketError(
                    f"cannot renew the credentials ({type(error).__name__})"
                ) from None
            token, expiry = self._credentials.token, self._credentials.expiry
            return {"token": token, "expires_at": expiry and expiry.replace(tzinfo=UTC)}
