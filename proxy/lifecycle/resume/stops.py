"""Stop strings, matched by the proxy: a new worker cannot see one that began on the old."""

from collections.abc import Sequence

from proxy.protocol.fields import Fields, read


def stops_in(fields: Fields) -> list[str]:
    stop = read(fields, "stop", str | list[str]) or []
    return [stop] if isinstance(stop, str) else stop


class StopStrings:
    def __init__(self, stops: Sequence[str], sent: str, *, include_stop: bool = False) -> None:
        """`sent` is the text that the client already has."""
        self._stops = [stop for stop in stops if stop]
        self._include_stop = include_stop
        self._reach = max(map(len, self._stops), default=1) - 1
        self._window = self._tail(sent)  # The text in which a stop may still have begun.
        self._sent = len(self._window)  # How much of the window the client has.
        self.stopped = False

    def feed(self, text: str) -> str:
        """The text that is now known to come before any stop."""
        window, sent = self._window + text, self._sent
        matches = [
            (start + len(stop), start)
            for stop in self._stops
            if (start := window.find(stop, max(0, len(self._window) - len(stop) + 1))) >= 0
        ]
        if matches:
            end, start = min(matches)
            self.stopped, self._window = True, ""
            return window[sent : end if self._include_stop else start]
        self._window = self._tail(window)
        safe = len(window) - len(self._window)
        self._sent = max(0, sent - safe)
        return window[sent:safe]

    def flush(self) -> str:
        """What was held back, once no more text will come."""
        held, self._window = self._window[self._sent :], ""
        return held

    def _tail(self, text: str) -> str:
        return text[max(0, len(text) - self._reach) :]
