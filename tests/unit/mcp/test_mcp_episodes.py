"""MCP servers in a project's episodes."""

import shutil

import pytest

from tests.support.agents import results, scripted
from tests.support.mcp_servers import Served
from tests.support.paths import MCP_SERVER
from tests.support.projects import row


@pytest.fixture
def served():
    yield (server := Served("http"))
    server.stop()


def test_a_servers_tools_are_offered_with_the_projects(served, play):
    calls = [("add", {"a": "1", "b": 2}), ("fail", {}), ("own", {}), ("meet", {"crowd": 1})]
    rows = [row(tools=["add", "fail", "own"])]
    (episode,) = play(
        "@tool\ndef own(): return 'mine'", calls, rows=rows, overrides=[f"rollout.mcp_url={served.url}"]
    )
    assert [call["outcome"] for call in episode["calls"]] == ["ok", "failed", "ok", "invalid"]
    assert (results(episode)[0], results(episode)[2]) == ("3", "mine")


@pytest.mark.parametrize(
    ("tools", "names", "copies", "message"),
    [
        ("@tool\ndef add(): ...", None, 1, "and tools.py both have a tool named add"),
        ("", None, 2, "both have a tool named add, fail"),
        ("", ["ad"], 1, "train.jsonl:1: unknown tool 'ad'\n  fix: did you mean 'add'?"),
    ],
)
def test_names_that_clash_or_are_unknown_are_refused(tools, names, copies, message, served, play):
    addresses = ",".join([served.url] * copies)
    play(tools, rows=[row(tools=names)], overrides=[f"rollout.mcp_url=[{addresses}]"], status=2)
    assert message in play.stderr


def test_a_server_that_is_down_or_a_key_that_is_missing_is_refused_before_any_episode(served, play):
    served.stop()
    for address, message in ((served.url, "can't be reached"), (f"'{served.url}?key=\\${{KEY}}'", "not in .env")):
        play("", overrides=[f"rollout.mcp_url={address}"], status=2)
        assert message in play.stderr


@pytest.mark.docker
def test_each_episode_has_its_own_server_in_a_container_without_a_network(play, docker_image, tmp_path):
    (tmp_path / "agent").mkdir()
    shutil.copy(MCP_SERVER, tmp_path / "agent/server.py")
    files = {
        "requirements.txt": "mcp>=2.4,<3",
        "start.sh": '#!/bin/sh\npython /server.py 8931 &\nexec "$@"\n',
        "Dockerfile.served": f"FROM {docker_image}\nCOPY server.py start.sh /\nRUN chmod +x /start.sh",
    }
    tools = "@tool(sandbox=True)\ndef interfaces(): return os.listdir('/sys/class/net')"
    calls = [("meet", {"crowd": 1}), ("meet", {"crowd": 3}), ("interfaces", {})]
    overrides = ["rollout.mcp_url=localhost:8931", "rollout.tool_timeout=2", "sandbox.warm=0"]

    def model(request):
        ending = ("crash", {}) if request.body["messages"][0]["content"] == "crash it" else "done"
        return scripted(calls, ending)(request)

    rows = [row(prompt, docker="local/served") for prompt in ("use it", "crash it")]
    episodes = play(tools, model=[model], files=files, rows=rows, overrides=overrides)
    for episode in episodes:
        met, alone, interfaces = results(episode)
        assert (met, "timed out" in alone, "eth0" in interfaces) == ("met", True, False)
    assert [episode["failure"] for episode in episodes] == [None, "the sandbox's MCP server died"]
