"""A TCP proxy that injects network faults between an app and Redis."""

import asyncio
from contextlib import suppress


class TcpProxy:
    """An async context manager that forwards connections from `url` to a loopback port."""

    def __init__(self, target_port):
        self.target_port = target_port
        """The port to which new connections are forwarded."""
        self.reply_delay = 0
        """The delay of each reply, in seconds."""
        self.replies_before_drop = None
        """After this many replies, drop one and close its connection. `None` drops none."""
        self._tasks = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept_connection, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *exc_info):
        self._server.close()
        await asyncio.sleep(0.01)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _accept_connection(self, reader, writer):
        forwarding = self._forward_connection(reader, writer)
        self._tasks.add(asyncio.create_task(forwarding, eager_start=True))

    async def _forward_connection(self, app_reader, app_writer):
        try:
            reader, writer = await asyncio.open_connection("127.0.0.1", self.target_port)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._copy_stream(app_reader, writer, inject_faults=False))
                tasks.create_task(self._copy_stream(reader, app_writer, inject_faults=True))
        finally:
            app_writer.close()

    async def _copy_stream(self, reader, writer, inject_faults):
        try:
            with suppress(ConnectionError):
                while data := await reader.read(65536):
                    if inject_faults:
                        await asyncio.sleep(self.reply_delay)
                        if self.replies_before_drop == 0:
                            self.replies_before_drop = None
                            return
                        if self.replies_before_drop:
                            self.replies_before_drop -= 1
                    writer.write(data)
        finally:
            writer.close()
