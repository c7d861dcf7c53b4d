"""Whole episodes in real sandboxes."""

import signal
from functools import partial
from uuid import uuid4

import pytest

from tests.support.agents import results, scripted, write_agent
from tests.support.endpoints import FakeEndpoint
from tests.support.projects import row, wait_until
from tests.support.sandboxes import containers_with

pytestmark = pytest.mark.docker

PYTHON = """
    state = {}
    @tool(sandbox=True, timeout=20)
    def python(code: str):
        exec(code, globals())
        return globals().pop("result", None)
    @tool(sandbox=True, timeout=0.5)
    def hang():
        subprocess.run(["sh", "-c", "echo $$ > /tmp/pid; exec sleep 600"])
    @tool(sandbox=True)
    def peek(args: ToolArgs): return args.metadata
    @tool
    def outside(): return os.path.exists("train.jsonl")
"""
# Everything that model-written code can read: the files that changed, and its own process's memory.
SEARCH = """
import re
places = "/tmp /home /root /work* /project /*.py /proc/*/environ"
found = os.popen("grep -rlsE --exclude-dir='python3.*' 'hidden-(answer|[l]ogic)' " + places).read()
with open("/proc/self/mem", "rb", 0) as memory:
    for start, end in re.findall(r"^(\\w+)-(\\w+) rw", open("/proc/self/maps").read(), re.M):
        memory.seek(int(start, 16))
        found += "memory" * bool(re.search(b"hidden-(answer|[l]ogic)", memory.read(int(end, 16) - int(start, 16))))
result = bool(found)
"""


def python(code):
    return "python", {"code": code}


@pytest.fixture(params=["docker", "bubblewrap"])
def boxed(request, play):
    """Like `play`, with every row in a sandbox. Afterwards no container may be left."""
    image = request.getfixturevalue("docker_image" if request.param == "docker" else "bubblewrap")
    mark = uuid4().hex

    def boxed(*turns, count=1, overrides=(), tools=PYTHON, **options):
        rows = [row(docker=image, docker_env={"MARK": mark}, metadata={"answer": "hidden-answer"})] * count
        return play(
            tools,
            *turns,
            rows=rows,
            overrides=[f"sandbox={request.param}", "sandbox.warm=1", *overrides],
            **options,
        )

    yield boxed
    assert request.param != "docker" or containers_with(f"MARK={mark}") == []


def test_files_and_variables_last_for_one_episode_and_its_rewards_see_the_files(boxed):
    rewards = """
        @reward(sandbox=True, precondition=True)
        def letters(args, messages):
            return len(open("notes").read()) * (args.metadata["answer"] == "hidden-answer")
    """
    note = python("open('notes', 'a').write('x'); state['n'] = result = state.get('n', 0) + 1")
    shadow = python("open('json.py', 'w').write('raise SystemExit')")
    for episode in boxed(note, [note, shadow, ("outside", {})], rewards=rewards, count=3):
        assert (results(episode), episode["total"]) == (["1", "2", "null", "true"], 2)


def test_rewards_and_metadata_stay_out_until_the_end_unless_a_tool_asks(boxed):
    rewards = "import grading\n@reward(sandbox=True)\ndef letters(args, messages): return len(grading.LOGIC)"
    files = {"grading.py": "LOGIC = 'hidden-logic'"}
    keep = python("state['kept'] = 'hidden-' + 'answer'")
    (episode,) = boxed(python(SEARCH), ("peek", {}), keep, python(SEARCH), rewards=rewards, files=files)
    assert results(episode) == ["false", '{"answer": "hidden-answer"}', "null", "true"]
    assert episode["total"] == 12


def test_only_named_secrets_enter(boxed, monkeypatch):
    monkeypatch.setenv("OF_THE_HOST", "1")
    rewards = "@reward(sandbox=True)\ndef letters(args, messages): return list(args.secrets) == ['NAMED']"
    list_variables = python("result = sorted({'NAMED', 'UNNAMED', 'OF_THE_HOST', 'MARK'} & set(os.environ))")
    (episode,) = boxed(
        list_variables,
        rewards=rewards,
        files={".env": "NAMED=1\nUNNAMED=2"},
        overrides=["sandbox.secrets=[NAMED]"],
    )
    assert (results(episode), episode["total"]) == (['["MARK", "NAMED"]'], 1)


def test_whatever_the_code_does_the_model_gets_a_message_and_its_files_stay(boxed):
    expected = [
        (("hang", {}), "timed out after 0.5 s"),
        (python("result = os.path.exists(f'/proc/{int(open(\"/tmp/pid\").read())}/cwd')"), "false"),
        (python("os._exit(1)"), "crashed"),
        (python("print('x' * 30_000_000); result = 'quiet'"), "quiet"),
        (python("result = 'x' * 30_000_000"), "[cut]"),
        (python("result = {'__vlm_image__': {'data': 'A' * 30_000_000}}"), "larger than 16 MiB"),
        (python("os.write(4, b'[1]\\n'); time.sleep(9)"), "crashed"),
        (python("result = os.path.exists('/tmp/pid')"), "true"),
    ]
    (episode,) = boxed([call for call, _ in expected], overrides=["rollout.max_tool_response=100"])
    for result, (_, fragment) in zip(results(episode), expected, strict=True):
        assert fragment in result
    assert episode["errors"] == []


def test_code_that_the_image_cannot_import_is_refused_before_any_episode(boxed, play):
    refusal = boxed(tools="import not_in_the_image\n@tool(sandbox=True)\ndef run(): ...", status=2)
    (problem,) = refusal["problems"]
    assert (problem["file"], problem["line"], play.requests) == ("agent/tools.py", 4, [])
    assert "in a sandbox" in problem["cause"]


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_no_container_outlives_its_command(signal_number, spawn, docker_image, tmp_path):
    mark = uuid4().hex
    write_agent(tmp_path, PYTHON, rows=[row(docker=docker_image, docker_env={"MARK": mark})] * 2)
    with FakeEndpoint(scripted(python("pass"), python("time.sleep(600)"))) as api:
        interruptible = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
        process = spawn("test", "--all", "--api-url", api.url, "sandbox.warm=1", preexec_fn=interruptible)
        wait_until(lambda: len(api.requests) == 4 or process.poll() is not None)
        assert len(containers_with(f"MARK={mark}")) >= 2
        process.send_signal(signal_number)
        wait_until(lambda: containers_with(f"MARK={mark}") == [], 20)
