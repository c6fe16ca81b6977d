"""Running another program, without a shell, for a bounded time and with bounded output.

Output goes to temporary files and not to pipes. A program may then leave a daemon behind that
keeps them open, and may finish its work after the autoscaler has exited.
"""

import asyncio
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from tempfile import TemporaryFile
from typing import IO

from muster.autoscale.drivers.driver import DriverError

COMMAND_TIMEOUT = 600.0  # Outlasts a cloud's call that waits for the machine, or a slow shutdown.
MAX_OUTPUT_BYTES = 16 << 20  # Far more than any progress report, so the program is in a loop.
QUOTED_BYTES = 1000  # Of the end of a failed program's output, where the cause is.
KILL_AFTER = 2.0  # Time to clean up after SIGTERM.
_POLL_INTERVAL = 0.05


async def run(
    command: Sequence[str], timeout: float, variables: Mapping[str, str] | None = None
) -> str:
    """Returns its standard output. If this is cancelled, the program is left to finish."""
    with TemporaryFile("a+b") as output, TemporaryFile("a+b") as errors:
        try:
            # Not asyncio's subprocess, which is killed when its loop closes.
            process = subprocess.Popen(  # noqa: ASYNC220
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                env={**os.environ, **(variables or {})},
                start_new_session=True,  # So that its children can be ended with it.
            )
        except (OSError, ValueError) as error:
            raise DriverError(f"cannot run {command[0]}: {error}") from None
        if problem := await _wait(process, timeout, (output, errors)):
            await _end(process)
        elif process.returncode == 0:
            return _tail(output, MAX_OUTPUT_BYTES)
        problem = problem or f"exited with status {process.returncode}"
        said = _tail(errors, QUOTED_BYTES).strip() or _tail(output, QUOTED_BYTES).strip()
        raise DriverError(f"{command[0]} {problem}" + (f": {said}" if said else ""))


async def _wait(
    process: subprocess.Popen[bytes], timeout: float, files: Sequence[IO[bytes]] = ()
) -> str | None:
    """Wait until it exits, or return the limit that it has passed."""
    deadline = time.monotonic() + timeout
    while process.poll() is None:
        if time.monotonic() > deadline:
            return f"did not finish in {timeout:g} s"
        if sum(map(_size, files)) > MAX_OUTPUT_BYTES:
            return f"wrote more than {MAX_OUTPUT_BYTES >> 20} MiB"
        await asyncio.sleep(_POLL_INTERVAL)
    return None


async def _end(process: subprocess.Popen[bytes]) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, PermissionError):  # The latter after `sudo`.
            os.killpg(process.pid, number)
        await _wait(process, KILL_AFTER)


def _size(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size


def _tail(file: IO[bytes], size: int) -> str:
    return os.pread(file.fileno(), size, max(_size(file) - size, 0)).decode(errors="replace")
