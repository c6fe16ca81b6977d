import pytest


@pytest.fixture(params=["whole", "streamed"])
def create(request, proxy):
    def create(**fields):
        fields = {"model": "simulated", "input": "Hello"} | fields
        if request.param == "whole":
            return client.responses.create(**fields)
        with client.responses.stream(**fields) as stream:
            events = list(stream)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert events[-1].type == f"response.{events[-1].response.status}"
        return events[-1].response

    with proxy.openai() as client:
        yield create
