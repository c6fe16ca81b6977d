import pytest

from tests.proxy.api.chats import Model


@pytest.fixture
def model(scripted):
    """The one worker on the stage."""
    scripted(script := Model())
    return script
