import os

from rnowflow.utils import events, redaction


def test_an_event_holds_no_secret(monkeypatch):
    reading, writing = os.pipe()
    monkeypatch.setattr(events, "_channel", writing)
    redaction.register({"API_KEY": "sk-Zq81LmT04vXw93KdPa7e"})
    assert events.send("started", {"overrides": ["description=sk-Zq81LmT04vXw93KdPa7e"]})
    os.close(writing)
    with os.fdopen(reading) as channel:
        assert events.parse(channel.read()).data == {"overrides": ["description=<secret:API_KEY>"]}
