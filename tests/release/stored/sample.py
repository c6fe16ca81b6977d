"""What a release stored and sent at one moment, and its files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec

TOKENIZER = "/opt/muster/simulated_tokenizer"  # Stands for the folder that the release was given.
FEEDS = ("cache", "load")


@dataclass(frozen=True)
class Sample:
    records: dict[str, str]  # Every key in etcd, with its value as it was written.
    status: dict  # `muster status --json`.
    state: dict  # The proxy's `/state`, from which that status was made.
    feeds: dict[str, bytes]  # Each from its snapshot to a heartbeat at that moment.

    def save(self, folder: Path):
        for name in ("records", "status", "state"):
            (folder / f"{name}.json").write_text(json.dumps(getattr(self, name), indent=2) + "\n")
        for name, feed in self.feeds.items():
            (folder / f"{name}.feed").write_bytes(feed)

    @classmethod
    def load(cls, folder: Path) -> Self:
        names = ("records", "status", "state")
        documents = (json.loads((folder / f"{name}.json").read_text()) for name in names)
        return cls(*documents, {name: (folder / f"{name}.feed").read_bytes() for name in FEEDS})


def frames(feed: bytes) -> list[bytes]:
    """The whole frames of a feed, each with its length. This shares no code with the product."""
    found = []
    while len(feed) >= (end := 4 + int.from_bytes(feed[:4])):
        found.append(feed[:end])
        feed = feed[end:]
    return found


def unpack(frame: bytes) -> list:
    return msgspec.msgpack.decode(frame[4:])


def bodies(feed: bytes) -> list[dict]:
    """Those of the snapshot and the deltas."""
    return [frame[-1] for frame in map(unpack, frames(feed)) if frame[0] != "heartbeat"]
