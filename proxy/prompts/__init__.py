"""Turns a request's body into the tokens that an engine will see, for routing and resuming."""

from controlplane.tokens.chat_template import Untokenizable
from controlplane.tokens.style import ChatStyle
from proxy.prompts.tokenizer import ChatTokenizer, TokenizerUnavailable, load_tokenizer

__all__ = ["ChatStyle", "ChatTokenizer", "TokenizerUnavailable", "Untokenizable", "load_tokenizer"]
