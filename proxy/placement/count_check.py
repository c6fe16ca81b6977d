"""Whether we make the same tokens of a model's prompts as its engine does, going by their count."""

from controlplane.overview.reports import TokenMismatch

# After so many prompts in a row on which we agree, the cause is taken to be gone: a rollout has
# ended, say, or it was one odd chat.
AGREEMENTS_TO_RECOVER = 50


class CountCheck:
    def __init__(self) -> None:
        self.mismatch: TokenMismatch | None = None
        self.sample_after = 0.0  # When next to ask for a count that no answer has brought.
        self._agreements = 0

    def doubts(self, *, is_chat: bool) -> bool:
        """A template bears only on chats, and a vocabulary on every prompt."""
        return self.mismatch is not None and (is_chat or not self.mismatch.is_chat)

    def note(self, worker_id: str, ours: int, engines: int, *, is_chat: bool) -> None:
        if ours != engines:
            self._agreements = 0
            if not (is_chat and self.doubts(is_chat=False)):  # Keep the one that says more.
                self.mismatch = TokenMismatch(worker_id, is_chat, ours, engines)
        elif self.doubts(is_chat=is_chat):
            self._agreements += 1
            if self._agreements >= AGREEMENTS_TO_RECOVER:
                self.mismatch = None
