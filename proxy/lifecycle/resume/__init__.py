"""Continues a broken stream on another worker, so that the client sees one stream.

The continuation is always a completion of the prompt's token ids plus the output so far. Every
engine takes that, so there is one mechanism; for a chat, its chunks are translated back.
"""
