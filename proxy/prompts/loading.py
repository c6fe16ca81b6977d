"""Finds a tokenizer's files, in a folder or on the hub. This blocks: call it from a thread."""

from functools import partial
from pathlib import Path

import tokenizers

from controlplane.tokens.chat_template import Finder, in_folder, read_templates
from proxy.prompts.tokenizer import ChatTokenizer


class TokenizerUnavailable(Exception):
    pass


def load_tokenizer(name: str) -> ChatTokenizer:
    """`name` is a folder, a `tokenizer.json`, or a model on the hub. Never pass a client's."""
    # Its thread pool would cost more CPU than it saves time, and replicas want the other cores.
    tokenizers.set_max_threads(1)
    try:
        path = Path(name).expanduser()
        folder = path.parent if path.is_file() else path
        find: Finder = partial(in_folder, folder) if folder.is_dir() else partial(_on_hub, name)
        vocabulary = path if path.is_file() else find("tokenizer.json")
        if vocabulary is None:
            raise FileNotFoundError("it has no tokenizer.json")
        tokenizer = tokenizers.Tokenizer.from_file(vocabulary)
        tokenizer.truncation = tokenizer.padding = None
        return ChatTokenizer(tokenizer.compile(), read_templates(find))
    except Exception as error:  # The hub, the file system, JSON and Jinja share no base class.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise TokenizerUnavailable(f"cannot load the tokenizer {name!r}: {cause}") from error


def _on_hub(name: str, file: str) -> Path | None:
    # Imported here, in the loading thread: it is slow to import, and many clusters never need it.
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

    try:
        return Path(hf_hub_download(name, file))
    except (EntryNotFoundError, HfHubHTTPError):
        if file == "tokenizer.json":
            raise
        return None
