"""Stands between a client and a server on loopback, to delay requests and to spoil some."""

import asyncio
import re
import threading
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote


class Request(NamedTuple):
    head: bytes

    @property
    def target(self):
        return unquote(self.head.split()[1].decode())

    @property
    def is_listing(self):
        return "list-type=" in self.target

    @property
    def is_download(self):
        """Not the one byte with which `run` finds out whether it may read."""
        return not self.is_listing and self.header("range") != "bytes=0-0"

    def header(self, name):
        found = re.search(rf"^{name}: (.*)\r$", self.head.decode(), re.I | re.M)
        return found and found[1]


class Answer(NamedTuple):
    """In place of the server's."""

    status: int
    body: bytes = b""
    headers: str = ""

    @classmethod
    def error(cls, status, code, more=""):
        return cls(status, f"<Error><Code>{code}</Code>{more}</Error>".encode())


class Cut(NamedTuple):
    """The connection ends after this much of the server's answer."""

    after: int = 0


class Proxy:
    def __init__(self, upstream_port, delay=0.0):
        self.delay = delay  # seconds, or a function that gives them
        self.fault = lambda request: None  # or an Answer, or a Cut
        self.rewrite = lambda head: head
        self.requests = []
        self.under_way = self.most_at_once = 0  # of the requests being delayed
        self._upstream_port = upstream_port
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(
            asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=1024)
        )
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def downloads(self):
        return [request for request in self.requests if request.is_download]

    async def _serve(self, reader, writer):
        answers, upstream = await asyncio.open_connection("127.0.0.1", self._upstream_port)
        allowance = [None]
        relay = asyncio.create_task(_relay(answers, writer, allowance))
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while True:
                request = Request(await reader.readuntil(b"\r\n\r\n"))
                body = await reader.readexactly(int(request.header("content-length") or 0))
                await self._hold(request)
                if isinstance(fault := self.fault(request), Answer):
                    head = f"HTTP/1.1 {fault.status} X\r\nContent-Length: {len(fault.body)}\r\n"
                    writer.write(f"{head}{fault.headers}\r\n".encode() + fault.body)
                else:
                    allowance[0] = None if fault is None else fault.after
                    upstream.write(self.rewrite(request.head) + body)
        relay.cancel()
        upstream.close()
        writer.close()

    async def _hold(self, request):
        self.requests.append(request)
        self.under_way += 1
        self.most_at_once = max(self.most_at_once, self.under_way)
        await asyncio.sleep(self.delay() if callable(self.delay) else self.delay)
        self.under_way -= 1

    def close(self):
        asyncio.run_coroutine_threadsafe(self._hang_up(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _hang_up(self):
        self._server.close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _relay(answers, writer, allowance):
    with suppress(OSError):
        while block := await answers.read(1 << 18):
            writer.write(block[: allowance[0]])
            await writer.drain()
            if allowance[0] is not None:
                allowance[0] -= len(block)
                if allowance[0] < 0:
                    break
    writer.close()
