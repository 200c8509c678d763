import pytest

from recurra.onnx.runtime import whole


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    """No test may depend on who wins a race on a busy machine."""
    monkeypatch.setattr(whole, "is_slower", lambda *_: False)
