"""A project that seems to need the network or secrets in its sandboxes must say whether it may have them."""

import pytest

from tests.support.agents import write_agent
from tests.support.projects import row

SANDBOXED = "@tool(sandbox=True)\ndef run(code: str):\n    'See https://example.com/docs.'\n    {}\n"
FILES = {
    ".env": "SEARCH_KEY=sk-12345678\nOPENAI_API_KEY=sk-87654321",
    "helper.py": "import httpx\ndef get(): httpx.get",
}


@pytest.fixture
def check(rnowflow, tmp_path):
    def check(tools, *overrides, status=2, image="python:3", files=None, **options):
        write_agent(tmp_path, tools, rows=[row(docker=image)], files=FILES | (files or {}), **options)
        return rnowflow("check", *overrides, status=status).err

    return check


@pytest.mark.parametrize(
    ("tools", "expected"),
    [
        ("import requests\n" + SANDBOXED.format("requests.get(code)"), "tools.py:4: "),
        (SANDBOXED.format("from urllib.request import urlopen"), "it uses urllib.request"),
        ("from helper import get as fetch\n" + SANDBOXED.format("fetch()"), "helper.py:1: "),
        ("URL = 'https://api.example.com'\n" + SANDBOXED.format("os.system('curl ' + URL)"), "api.example.com"),
        (SANDBOXED.format("os.system(f'pip install {code}')"), "pip install"),
    ],
)
def test_a_need_for_the_network(tools, expected, check):
    refusal = check(tools)
    assert expected in refusal
    assert "add sandbox.network=true" in refusal
    check(tools, "sandbox.network=false", status=0)


def test_a_need_for_secrets(check):
    tools = SANDBOXED.format("os.environ['SEARCH_KEY']")
    assert "'sandbox.secrets=[SEARCH_KEY]'" in check(tools)
    assert "did you mean 'SEARCH_KEY'" in check(tools, "sandbox.secrets=[SERCH_KEY]")
    check(tools, "sandbox.secrets=[]", status=0)
    assert "SEARCH_KEY" in check("sys.key = os.getenv('SEARCH_KEY')\n" + SANDBOXED.format("pass"))


def test_a_judge_in_a_sandbox_needs_both(check):
    refusal = check("", rewards="@reward(sandbox=True)\ndef letters(args, messages): return llm_judge('?')")
    assert "sandbox.network=true" in refusal
    assert "sandbox.secrets=[OPENAI_API_KEY]" in refusal


def test_a_browser_image(check):
    files = {"Dockerfile.web": "# a note\nFROM mcr.example.com/playwright"}
    assert "Dockerfile.web:2: " in check("", "rollout.mcp_url=localhost:8931", image="local/web", files=files)


def test_what_runs_on_this_machine_or_stays_in_the_sandbox_needs_no_permission(check):
    on_host = "import json\n@tool\ndef search():\n    import requests\n    os.environ['SEARCH_KEY']\n"
    check(on_host + SANDBOXED.format("exec(code)"), status=0)
    check(SANDBOXED.format("import requests; requests.get('http://localhost:80')"), status=0)


def test_code_never_runs_on_this_machine_for_want_of_a_sandbox(rnowflow, tmp_path, monkeypatch):
    write_agent(
        tmp_path, f"open({str(tmp_path / 'ran')!r}, 'w')\n" + SANDBOXED.format("pass"), rows=[row(docker="x")]
    )
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    for overrides in ([], ["sandbox=none"]):
        refusal = rnowflow("test", "--api-url", "http://127.0.0.1:9", *overrides, status=2).err
        assert "sandbox=bubblewrap" in refusal
    assert not (tmp_path / "ran").exists()
