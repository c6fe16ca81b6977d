"""The driver that runs the operator's own start and stop commands.

A command is split into words once, before any value is put in, and no shell runs it. So a value
stays within its word. Models' names and addresses come from the registry, and are checked as well.
"""

import re
import shlex
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import PurePath

from controlplane.net.urls import authority, base_url, host_and_port
from controlplane.registry.roster import address_of
from controlplane.workers import INSTANCE_LABEL, Worker
from muster.autoscale.drivers import programs
from muster.autoscale.drivers.driver import Driver, DriverError, Survey
from muster.autoscale.ledger import Instance, Phase
from muster.autoscale.pools import Pool

START_VALUES = ("instance", "model", "role")
STOP_VALUES = (*START_VALUES, "id", "host", "address")
VARIABLE_PREFIX = "MUSTER_WORKER_"

_PLACEHOLDER = re.compile(r"(?<![${%])\{([a-z_]+)\}")  # Not a shell's ${x}, or curl's %{x}.
_PLAIN = re.compile(r"[\w@%+=:,./-]+|\[[0-9a-fA-F:.]+\]:\d+")  # A shell would leave it as it is.
_ADDRESS_LINE = re.compile(r"^address=(\S+)\s*$", re.MULTILINE)


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]

    @classmethod
    def parse(cls, text: str, values: Collection[str]) -> "Command":
        words = shlex.split(text)
        if not words or not shutil.which(words[0]):
            raise ValueError(f"{text!r} does not begin with a program that can be run")
        for name in _PLACEHOLDER.findall(text):
            if name not in values:
                known = ", ".join(f"{{{value}}}" for value in values)
                raise ValueError(f"{{{name}}} is none of {known}")
        return cls(tuple(words))

    def fill(self, values: Mapping[str, str]) -> list[str]:
        return [self.words[0], *(self._fill(word, values) for word in self.words[1:])]

    def _fill(self, word: str, values: Mapping[str, str]) -> str:
        # A word with spaces is likely a script, and ssh hands all its words to a remote shell.
        in_script = " " in word or any(PurePath(each).name == "ssh" for each in self.words)
        in_script |= "-c" in self.words[: self.words.index(word)][-1:]

        def checked(found: re.Match[str]) -> str:
            value = values[found[1]]
            if not value:
                raise DriverError(f"{found[0]} is not known for this instance")
            if value.startswith("-") or (in_script and not _PLAIN.fullmatch(value)):
                raise DriverError(
                    f"{found[0]} is {value!r:.100}, which could be taken for an option or for "
                    f"code. Have a script read {VARIABLE_PREFIX}{found[1].upper()} instead"
                )
            return value

        return _PLACEHOLDER.sub(checked, word)


class CommandDriver(Driver):
    def __init__(self, start: Command, stop: Command, timeout: float) -> None:
        self._start, self._stop, self._timeout = start, stop, timeout

    async def survey(
        self, pool: Pool, workers: Collection[Worker], known: Mapping[str, Instance]
    ) -> Survey:
        # An address that is promised again belongs to the instance that is starting.
        in_order = sorted(known.values(), key=lambda instance: instance.phase is Phase.STARTING)
        promised = {address_of(base_url(i.address)): i.name for i in in_order if i.address}
        by_address = {
            worker.id: promised[address_of(worker.url)]
            for worker in workers
            if INSTANCE_LABEL not in worker.labels and address_of(worker.url) in promised
        }
        return Survey({**by_address, **(await super().survey(pool, workers, known)).instance_of})

    async def start(self, pool: Pool, name: str) -> str:
        output = await self._run(self._start, instance=name, model=pool.model, role=pool.role)
        lines = _ADDRESS_LINE.findall(output)
        try:
            return authority(*host_and_port(base_url(lines[-1]))) if lines else ""
        except ValueError as error:
            raise DriverError(f"the address that it printed is wrong: {error}") from None

    async def stop(self, pool: Pool, instance: Instance) -> None:
        host, port = host_and_port(instance.location) if instance.location else ("", 0)
        await self._run(
            self._stop,
            instance=instance.name,
            model=pool.model,
            role=pool.role,
            id=instance.worker_id,
            host=host,
            address=host and authority(host, port),
        )

    async def _run(self, command: Command, **values: str) -> str:
        variables = {VARIABLE_PREFIX + name.upper(): value for name, value in values.items()}
        return await programs.run(command.fill(values), self._timeout, variables)
