import pytest

from keysift.queueing.geometry import Form


@pytest.fixture
def set_chunk(monkeypatch):
    """Short chunks give a small queue as many levels as a huge one has, and make its pushes long and its pops large."""
    return lambda chunk: monkeypatch.setattr(Form.__new__, "__defaults__", ((), chunk))
