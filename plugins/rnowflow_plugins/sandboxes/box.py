"""Boxes and providers, as far as they are alike: everything rests on starting a command in a box."""

import asyncio
import logging
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress

from rnowflow.api import Box, BoxProcess, BoxProvider, Refused, Unavailable
from rnowflow_plugins.sandboxes.guest import guest_program
from rnowflow_plugins.sandboxes.quota import Disk, Quota
from rnowflow_plugins.sandboxes.streams import Command

log = logging.getLogger(__name__)

PATIENCE = 30
"""Seconds for a box to do something trivial, on a machine that may be very busy."""

_QUOTA_INTERVAL = 0.1

# For images without Python. They keep to the protocol of guest/relay.py.
SHELL_RELAYS = {
    "bash": """
        { exec 3<>/dev/tcp/127.0.0.1/$0 || exec 3<>/dev/tcp/::1/$0; } 2>/dev/null || { printf -; exit; }
        printf +; exec 4<&0; cat <&3 & cat <&4 >&3 &
        wait -n; kill $(jobs -p)""",
    "nc": """
        for host in 127.0.0.1 ::1; do nc -w 1 $host $0 </dev/null >/dev/null && printf + && exec nc $host $0; done
        printf -""",
}


class CommandBox(Box):
    """A box in which everything is done by starting a command."""

    def __init__(self, image: str, programs: Mapping[str, str], disk: Disk) -> None:
        """`programs` has the paths of `python`, `bash` and `nc`, as far as the image has them."""
        self._image, self._programs = image, programs
        self._quota = Quota(disk, self._disk_use)
        self._commands: set[Command] = set()
        self._closing: asyncio.Task[None] | None = None
        self.removed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @abstractmethod
    async def start(self) -> None:
        """However this ends, `_remove` must be able to clear up after it."""

    @abstractmethod
    async def _spawn(self, command: Sequence[str], environment: Mapping[str, str]) -> Command: ...

    @abstractmethod
    async def _remove(self) -> None: ...

    @abstractmethod
    async def _disk_use(self) -> int:
        """The bytes that the box's files take."""

    async def _terminate(self) -> None:
        """The last thing that runs in the box."""

    async def python(self, arguments: Sequence[str]) -> BoxProcess:
        if not (python := self._programs.get("python")):
            raise no_python(self._image)
        return _Supervised(self, await self._run(*guest_program(python, "supervisor", python, *arguments)))

    async def connect(self, port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        relay = await self._run(*self._relay(port))
        answer = b""
        try:
            with suppress(TimeoutError):
                answer = await asyncio.wait_for(relay.output.stdout.read(1), PATIENCE)
        finally:
            if answer != b"+":
                relay.close()
        if answer == b"+":
            return relay.output.stdout, relay.stdin
        if answer == b"-":
            raise ConnectionRefusedError(f"nothing listens on port {port} in the sandbox")
        raise Unavailable(f"port {port} of the sandbox can't be reached: {relay.output.stderr_tail()}")

    async def alive(self) -> bool:
        # Asking the engine would not do: for a moment, it still lists a dead container as running.
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(PATIENCE):
                command = await self._run(["sh", "-c", "echo alive"], {})
                return await command.output.stdout.read(64) == b"alive\n"
        return False

    async def overflow(self) -> str | None:
        for _ in range(2):  # a measurement that is under way may have begun before the last write
            self._quota.disk.refresh()
            if measuring := self.enforce_quota():
                await asyncio.wait([measuring], timeout=PATIENCE)
        return self._quota.overflow

    def enforce_quota(self) -> asyncio.Task[None] | None:
        return None if self._closing else self._quota.check_if_due(self._evict)

    async def abandon(self) -> None:
        """Remove a box in which a process can't be ended."""
        await self.close()

    async def close(self) -> None:
        await asyncio.shield(self._begin_closing())

    def _evict(self) -> None:
        for command in self._commands:
            command.end_input()  # or it would go on writing while the terminate script runs
        self._begin_closing()

    def _begin_closing(self) -> asyncio.Task[None]:
        self._closing = self._closing or asyncio.create_task(self._close())
        return self._closing

    async def _close(self) -> None:
        try:
            await self._terminate()
            for command in self._commands:
                command.output.discard()  # an engine can't remove a container whose output is stuck
            await self._remove()
        except Unavailable as error:
            log.debug("A sandbox could not be removed yet: %s", error)
        finally:
            for command in self._commands:
                command.close()
            self.removed.set_result(None)

    async def _run(self, arguments: Sequence[str], environment: Mapping[str, str]) -> Command:
        if not self._closing:
            for ended in [command for command in self._commands if command.output.ended.is_set()]:
                ended.close()
                self._commands.remove(ended)
            command = await self._spawn(arguments, environment)
            if not self._closing:
                self._commands.add(command)
                return command
            command.close()
        raise Unavailable("the sandbox has been removed")

    def _relay(self, port: int) -> tuple[list[str], dict[str, str]]:
        if python := self._programs.get("python"):
            return guest_program(python, "relay", str(port))
        for program, shell in (("bash", "bash"), ("nc", "sh")):
            if program in self._programs:
                return [shell, "-c", SHELL_RELAYS[program], str(port)], {}
        raise Refused(
            f"port {port} of the image {self._image!r} can't be reached: it has no python3, bash or nc",
            "add one of them to the image",
        )


class _Supervised(BoxProcess):
    """A process under guest/supervisor.py."""

    def __init__(self, box: CommandBox, command: Command) -> None:
        self._box, self._command = box, command
        self._killed = False
        self.stdout = command.output.stdout

    async def write(self, data: bytes) -> None:
        if self._killed or self._command.output.ended.is_set() or self._command.stdin.is_closing():
            raise ConnectionResetError("the process in the sandbox has ended")
        self._command.stdin.write(data)
        await self._command.stdin.drain()

    async def kill(self) -> None:
        self._killed = True
        self._command.output.discard()
        self._command.end_input()
        try:
            await asyncio.wait_for(self._command.output.ended.wait(), PATIENCE)
        except TimeoutError:
            await self._box.abandon()

    def stderr_tail(self) -> str:
        return self._command.output.stderr_tail()


class TrackingProvider(BoxProvider):
    """A provider that knows each box from before it starts until it has been removed, and watches its disk."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._watchdog: asyncio.Task[None] | None = None
        self._boxes: set[CommandBox] = set()
        self._closed = False

    @abstractmethod
    async def _new_box(self, image: str, environment: Mapping[str, str]) -> CommandBox:
        """One that has not started, and so holds nothing yet."""

    async def create(self, image: str, environment: Mapping[str, str]) -> Box:
        box = await self._new_box(image, environment)
        self._ensure_open()
        self._boxes.add(box)
        box.removed.add_done_callback(lambda _: self._boxes.discard(box))
        try:
            await box.start()
            self._ensure_open()
            self._watchdog = self._watchdog or asyncio.create_task(self._enforce_quotas())
        except BaseException:
            await box.close()
            raise
        return box

    async def close(self) -> None:
        self._closed = True
        if self._watchdog:
            self._watchdog.cancel()
        await asyncio.gather(*(box.close() for box in self._boxes))

    async def _enforce_quotas(self) -> None:
        while True:
            await asyncio.sleep(_QUOTA_INTERVAL)
            self._disk.refresh()
            for box in self._boxes:
                box.enforce_quota()

    def _ensure_open(self) -> None:
        if self._closed:
            raise Unavailable("the sandboxes have been shut down")


def no_python(image: str) -> Refused:
    return Refused(
        f"the image {image!r} has no Python 3.9 or later on its PATH, which sandbox=True needs",
        "add Python to it, or use the image rnowflow/python",
    )
