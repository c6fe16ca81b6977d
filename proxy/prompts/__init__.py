"""From a request's body to the tokens that an engine will see, for routing and for resuming."""

from controlplane.tokens.chat_template import Untokenizable
from proxy.prompts.loading import TokenizerUnavailable, load_tokenizer
from proxy.prompts.tokenizer import ChatTokenizer

__all__ = ["ChatTokenizer", "TokenizerUnavailable", "Untokenizable", "load_tokenizer"]
