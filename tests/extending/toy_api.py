"""A client API with its own route, key header, events and errors."""

from proxy.api.front_end import FrontEnd, ParsedRequest, ResponseWriter
from proxy.protocol.chunks import COMPLETIONS
from proxy.protocol.errors import bad_field
from proxy.protocol.fields import encode, given, parse_answer, raw, read
from proxy.protocol.sse import named_frame


class ToyApi(FrontEnd):
    def __init__(self, replica):
        self.inference_routes = {("POST", "/toy/say"): parse}

    def api_key(self, request):
        return request.headers.get(b"x-toy-key", b"")

    def error_body(self, error):
        return encode({"oops": error.message})


def parse(fields):
    if "say" not in fields:
        raise bad_field("say", "is required")
    live, words = given(fields, "live"), read(fields, "words", int)
    body = {"prompt": fields["say"], "max_tokens": raw(words), "stream": raw(live)}
    return ParsedRequest(COMPLETIONS, None, [body], live, words, writer=Writer())


class Writer(ResponseWriter):
    def whole(self, bodies):
        return encode({"said": text_of(bodies[0])})

    def event(self, index, data):
        text = text_of(data)
        return named_frame("word", encode(text)) + named_frame("length", encode(len(text)))

    def ending(self):
        return named_frame("end", b"null")

    def failure(self, error, transcript):
        return named_frame("oops", encode(error.message))


def text_of(data):
    return "".join(choice["text"] for choice in parse_answer(data)["choices"])
