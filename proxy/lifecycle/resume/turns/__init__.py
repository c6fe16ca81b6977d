"""Resumes an agent's turn: a stream with reasoning, tool calls, a grammar or images.

The engine's parsers have cut such a stream into reasoning, text and calls, and their state has died
with the worker. The proxy has no parser. It has the next worker's parsers do the work again, and
checks what they make of it. Tool calls are held back until the turn ends, so a break only ever has
to be mended in reasoning or in text, and the calls are simply made again.

Say that a model wrote `<think>Hm</think>Let me look.<tool_call>{"name": "l`, and the client has the
reasoning `Hm` and the text `Let me look.`.

1. `turn` knows what the client has, and cuts the raw output there: `<think>Hm</think>Let me look.`.
   The raw output comes from the stream's token ids or its logprobs. Where it has neither, the tags
   are taken from the chat template.
2. `ways` asks a worker for the rest. It puts the raw output into the prompt, as token ids or as
   the last message. Or it replays: the request goes again, and what the client has is skipped.
3. `seams` checks the place where the two streams meet, before the client gets anything new. If they
   do not fit, the next way is tried, and when none is left the stream ends with an error.
4. `splicer` gives the new chunks the first stream's id, and the usage of the whole turn.

A replay works on every engine and with any grammar, but only if the answer comes out the same,
which a sampled one seldom does. The other ways work for sampled answers too.
"""
