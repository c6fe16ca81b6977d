import pytest

from tests.proxy.streams import HELLO


@pytest.fixture(params=["whole", "streamed"])
def create(request, proxy):
    def create(**fields):
        fields = {"model": "simulated", "max_tokens": 12, "messages": HELLO} | fields
        if request.param == "whole":
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    with proxy.anthropic() as client:
        yield create
