"""LightLLM's `parameters`, as the fields of an OpenAI completion."""

from collections.abc import Set
from typing import Any

from controlplane.capabilities import Engine
from proxy.protocol.errors import ApiError, bad_field
from proxy.protocol.fields import (
    Fields,
    check_copied,
    given,
    is_long,
    parse_body,
    raw,
    read,
    without,
)

MAX_SAMPLES = 8  # LightLLM's limit on `best_of`.
ANY_SEED = -1
GREEDY_BELOW = 1e-5  # LightLLM's threshold for a temperature.

_ALL = frozenset(Engine)
_NONE = frozenset[Engine]()

# A master's fields for the hand-off. No client may set them.
RESERVED = frozenset(
    {"group_request_id", "suggested_dp_index", "pd_master_node_id"}
    | {"move_kv_to_decode_node", "nixl_params", "pd_kv_trans_params"}
)

_SAME_NAME = ("presence_penalty", "frequency_penalty", "repetition_penalty", "ignore_eos")
_TRANSLATED = frozenset(
    {"do_sample", "temperature", "top_p", "top_k", "seed", "n", "best_of", "max_new_tokens"}
    | {"stop_sequences", "stop", "guided_json", "return_details", "details", "return_full_text"}
    | {*_SAME_NAME}
)
# TGI's clients send these, and LightLLM does nothing with them.
_IGNORED = frozenset(
    {"typical_p", "truncate", "watermark", "decoder_input_details", "top_n_tokens"}
    | {"token_healing_top_k", "token_healing_unmerge_last_token"}
)
# LightLLM's prefill and decode workers apply no constraint.
_CONSTRAINING = Engine.which(lambda can: not can.need_bridge)


def _taking(field: str) -> frozenset[Engine]:
    return Engine.which(lambda can: field in can.extra_fields)


# Those that only some completions have: by which name, and on which engines.
_RARE: dict[str, tuple[str, frozenset[Engine]]] = {
    "min_new_tokens": ("min_tokens", _ALL),
    "skip_special_tokens": ("skip_special_tokens", _ALL),
    "add_special_tokens": ("add_special_tokens", _taking("add_special_tokens")),
    "allowed_token_ids": ("allowed_token_ids", _taking("allowed_token_ids")),
}
# The values that ask for nothing, where that is not simply zero, false or empty.
_NEUTRAL: dict[str, object] = {
    "min_new_tokens": 1,
    "add_special_tokens": True,
    "skip_special_tokens": True,
    "add_spaces_between_special_tokens": True,
    "exponential_decay_length_penalty": [1, 1.0],
    "image_max_patch_num": -1,
    "prompt_logprobs": -1,
}


class Parameters:
    def __init__(self, body: Fields) -> None:
        check_copied("parameters", len(body.get("parameters", b"")))
        parameters: Fields = read(body, "parameters", Fields) or {}
        self.fields = without(parameters, *RESERVED, *_IGNORED)
        self._body = body

    @property
    def demands(self) -> dict[str, Set[Engine]]:
        """What not every completion can carry, by name, with the engines on which it can."""
        names = [name for name in self.fields if name not in _TRANSLATED and self._asks(name)]
        demands: dict[str, Set[Engine]] = {n: _RARE[n][1] if n in _RARE else _NONE for n in names}
        if self.wants("guided_json"):
            demands["guided_json"] = _CONSTRAINING
        if not all(isinstance(stop, str) for stop in self._stops):
            demands["stop_sequences"] = _NONE  # As token ids.
        media: Fields = read(self._body, "multimodal_params", Fields) or {}
        if any(given(media, kind) for kind in media):
            demands["multimodal_params"] = _NONE
        return demands

    @property
    def max_new_tokens(self) -> int | None:
        limit = read(self.fields, "max_new_tokens", int)
        if limit is not None and limit < 1:
            raise bad_field("max_new_tokens", "must be at least 1")
        return limit

    @property
    def samples(self) -> int:
        places = ((self.fields, "best_of"), (self.fields, "n"), (self._body, "num_beam"))
        counts = {read(fields, name, int) for fields, name in places} - {None}
        samples = 1 if not counts else counts.pop()
        if counts or not samples or not 1 <= samples <= MAX_SAMPLES:
            raise bad_field("best_of", f"must be from 1 to {MAX_SAMPLES}, and equal to `n`")
        return samples

    @property
    def samples_randomly(self) -> bool:
        temperature = read(self.fields, "temperature", float)
        greedy = temperature is not None and 0 <= temperature < GREEDY_BELOW
        return bool(read(self.fields, "do_sample", bool)) and not greedy

    def wants(self, *names: str) -> bool:
        return any(given(self.fields, name) for name in names)

    def completion(self, sample: int) -> Fields:
        """All but the prompt and the token limit. Values go unread: the engine judges them."""
        fields = {name: self.fields[name] for name in _SAME_NAME if self._is_set(name)}
        fields |= {new: self.fields[name] for name, (new, _) in _RARE.items() if self._asks(name)}
        if self._stops:
            fields["stop"] = raw(self._stops)
        if self.wants("guided_json"):
            fields["response_format"] = raw(self._response_format())
        return fields | self._randomness(sample)

    def _randomness(self, sample: int) -> Fields:
        if not self.samples_randomly:
            return {"temperature": raw(0)}
        fields = {
            name: self.fields[name] for name in ("temperature", "top_p") if self._is_set(name)
        }
        if read(self.fields, "top_k", int) not in (None, -1):  # Engines spell "all" differently.
            fields["top_k"] = self.fields["top_k"]
        if (seed := read(self.fields, "seed", int)) is not None and seed != ANY_SEED:
            fields["seed"] = raw(seed + sample)
        return {"temperature": raw(1.0)} | fields

    @property
    def _stops(self) -> list[str | list[int]]:
        kind = str | list[str | list[int]]
        stops = read(self.fields, "stop_sequences", kind) or read(self.fields, "stop", kind) or []
        return [stops] if isinstance(stops, str) else stops

    def _response_format(self) -> dict[str, object]:
        schema = read(self.fields, "guided_json", str | dict[str, Any])
        try:
            schema = parse_body(schema.encode()) if isinstance(schema, str) else schema
        except ApiError:
            raise bad_field("guided_json", "is not a JSON schema") from None
        return {"type": "json_schema", "json_schema": {"name": "guided_json", "schema": schema}}

    def _is_set(self, name: str) -> bool:
        return is_long(self.fields, name) or read(self.fields, name, object) is not None

    def _asks(self, name: str) -> bool:
        if name in _NEUTRAL:
            return read(self.fields, name, object) not in (None, _NEUTRAL[name])
        return given(self.fields, name)
