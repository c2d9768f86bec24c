"""The errors of moving bytes."""

from milkweed.abi.layout import Status


class TransferError(Exception):
    """A piece could not be had. The status says how the transfer failed."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


class SourceError(TransferError):
    """The source itself failed, and has had its retries."""

    def __init__(self, cause: str) -> None:
        super().__init__(Status.REFUSED)
        self.cause = cause
