"""The way from one region to another, which can be cut."""

import asyncio
from contextlib import suppress


class Cable:
    """A TCP relay on loopback. While cut it passes nothing and closes nothing, as a dead link."""

    def __init__(self, to_port: int) -> None:
        self.whole = asyncio.Event()
        self.whole.set()
        self._to_port = to_port

    async def listen(self) -> asyncio.Server:
        server = await asyncio.start_server(self._join, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        return server

    async def _dial(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        return await asyncio.open_connection("127.0.0.1", self._to_port)

    async def _join(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, asyncio.CancelledError):
            await self.whole.wait()
            far_reader, far_writer = await self._dial()
            await asyncio.gather(self._pass(reader, far_writer), self._pass(far_reader, writer))
        writer.close()

    async def _pass(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                await self.whole.wait()
                if writer.is_closing():
                    break
                writer.write(data)
                await writer.drain()
        await self.whole.wait()
        writer.close()
