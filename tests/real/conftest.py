from types import SimpleNamespace

import pytest

from controlplane.tokens import chat_template
from devengine import DEFAULT_MODEL
from devengine.download import download
from tests.real.templates.comparison import NOW


@pytest.fixture(scope="session")
def weights():
    return download(DEFAULT_MODEL)


@pytest.fixture
def stopped_clock(monkeypatch):
    monkeypatch.setattr(chat_template, "datetime", SimpleNamespace(now=lambda: NOW))
