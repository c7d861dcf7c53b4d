import pytest

from rnowflow.utils.http import client_for
from tests.support.endpoints import FakeEndpoint


@pytest.fixture
def proxy(monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with FakeEndpoint("") as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("ALL_PROXY", "socks5://127.0.0.1:1")
        yield proxy


def test_a_loopback_request_goes_through_no_proxy(proxy):
    with FakeEndpoint("") as server, client_for(server.url) as client:
        client.post(server.url, json={"messages": []})
    assert (len(server.requests), len(proxy.requests)) == (1, 0)


def test_another_host_is_reached_through_the_http_proxy(proxy):
    with client_for("http://cluster.invalid") as client:
        client.post("http://cluster.invalid/v1", json={"messages": []})
    assert len(proxy.requests) == 1
