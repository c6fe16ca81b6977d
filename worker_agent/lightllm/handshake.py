"""A worker's first frame, and the version of the protocol that it implies."""

from dataclasses import dataclass

import msgspec

from controlplane.detection import DetectionError
from controlplane.workers import Role


@dataclass(frozen=True, slots=True)
class ProtocolVersion:
    """The two versions of the paged flow differ, for us, only in the names of their classes."""

    name: str
    status_class: str
    decode_node_class: str


NIXL = ProtocolVersion("nixl", "NixlUpKVStatus", "NIXLDecodeNodeInfo")
V1_2 = ProtocolVersion("1.2", "PDUpKVStatus", "PDDecodeNodeInfo")
PROTOCOLS = {protocol.name: protocol for protocol in (NIXL, V1_2)}


class StartArguments(msgspec.Struct, frozen=True):
    model_dir: str
    max_req_total_len: int
    max_total_token_num: int | None = None
    pd_trans_mode: str | None = None
    data_type: str | None = None
    llm_kv_type: str | None = None
    chat_template: str | None = None  # A file that replaces the model's own.


class Handshake(msgspec.Struct, frozen=True):
    mode: str
    start_args: StartArguments

    @property
    def role(self) -> Role:
        return Role.parse(self.mode.removeprefix("nixl_"))

    @property
    def hides_failed_transfers(self) -> bool:
        """Whether the build is older than the status for a failure, and feigns a stop instead."""
        return self.start_args.pd_trans_mode is None

    def protocol(self, assumed: ProtocolVersion | None) -> ProtocolVersion:
        """The protocol names no version, so this goes by what changed along with it."""
        if self.mode in ("nixl_prefill", "nixl_decode"):
            return assumed or NIXL
        if self.mode not in ("prefill", "decode"):
            raise DetectionError(f"unknown LightLLM protocol: the run mode is {self.mode!r:.40}")
        if assumed is None and self.start_args.pd_trans_mode is None:
            raise DetectionError(
                f"unknown LightLLM protocol: run mode {self.mode} without pd_trans_mode may be the "
                f"classic flow. Use run mode nixl_{self.mode}, or LightLLM 1.2, or register its "
                "pd_master. For a build that has only the paged flow, pass --bridge-protocol 1.2"
            )
        return assumed or V1_2
