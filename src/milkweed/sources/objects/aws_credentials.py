"""Finds AWS credentials, and does not take a busy metadata service for the lack of any.

botocore gives that service one try of one second, so that a machine without one waits no longer.
Where all of a node's ranks ask at once, it is slow or refuses some.
"""

import os
import socket
import time
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import botocore.session
from botocore.utils import InstanceMetadataFetcher, resolve_imds_endpoint_mode

PAUSES = (0.2, 0.4, 0.8, 1.6)
TRY_SECONDS, MOST_SECONDS = 3, 10


def wants_anonymity() -> bool:
    return os.environ.get("AWS_NO_SIGN_REQUEST", "").lower() in ("1", "true", "yes")


def find_session() -> tuple[Any, Any]:
    """Returns a session of botocore's, and its credentials or None. Raises what botocore does."""
    session = botocore.session.get_session()
    if wants_anonymity():
        return session, None
    if (credentials := session.get_credentials()) or not _has_metadata_service(session):
        return session, credentials
    deadline = time.monotonic() + MOST_SECONDS
    for pause in PAUSES:
        time.sleep(pause)
        session = botocore.session.get_session()  # each reads its settings only once
        seconds = max(session.get_config_variable("metadata_service_timeout"), TRY_SECONDS)
        session.set_config_variable("metadata_service_timeout", seconds)
        if (credentials := session.get_credentials()) or time.monotonic() > deadline:
            break
    return session, credentials


def _has_metadata_service(session: Any) -> bool:
    """Returns whether anything takes connections where botocore has just asked."""
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        return False
    config = {
        "ec2_metadata_service_endpoint": session.get_config_variable(
            "ec2_metadata_service_endpoint"
        ),
        "ec2_metadata_service_endpoint_mode": resolve_imds_endpoint_mode(session),
    }
    url = urlsplit(InstanceMetadataFetcher(config=config).get_base_url())
    address = url.hostname, url.port or (443 if url.scheme == "https" else 80)
    # The wait is long enough for the kernel to send a dropped request again.
    with suppress(OSError), socket.create_connection(address, 1.5):
        return True
    return False
