"""The Python API's child process: what reaches the caller, and what must not."""

import json
import logging
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import rnowflow as api
from rnowflow.utils import privacy, redaction
from rnowflow.workflows.python.parent import run_in_child
from tests.support.projects import is_running, read_until, wait_until

SECRET = "sk-Zq81LmT04vXw93KdPa7e"
ENDLESS = {"trainer.num_epochs": 10_000}

CALLER = """
import asyncio, json, os, random, signal, sys
import rnowflow

def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    return handlers, random.getstate(), dict(os.environ), os.getcwd()

def double(number: int) -> int:
    "Double a number."
    return 2 * number

def process_id(args, messages):
    return float(os.getpid())

async def main():
    signal.signal(signal.SIGTERM, print)
    before, steps = state(), []
    overrides = {"tracker": "none", "trainer.max_steps": 2, "rollout.max_tokens": 4, "rollout.max_turns": 2}
    run = rnowflow.train(
        rows=[{"prompt": "hello"}], rewards=[process_id], tools=[double], model=sys.argv[1], overrides=overrides,
        on_step=steps.append,
    )
    result = await asyncio.to_thread(rnowflow.evaluate, model=run)
    rnowflow.diagnose(run)
    assert state() == before
    assert steps == run.metrics and len(steps) == 2
    assert result["reward/mean"] not in (0, os.getpid())
    assert list(json.loads((run.dir / "tools.json").read_text())) == ["double"]
    print(json.dumps([name for name in ("torch", "ray", "mlflow") if name in sys.modules]))

asyncio.run(main())
"""


def report_environment(display):
    redaction.register({"API_KEY": SECRET})
    logging.getLogger("rnowflow.test").warning("the key is %s", SECRET)
    with display.counting(f"Counting {SECRET}", 1):
        print("from a library")
    return {name: os.environ[name] for name in privacy.ENVIRONMENT}


def refuse(display):
    redaction.register({"API_KEY": SECRET})
    raise api.Refused(f"{SECRET} is wrong", "change it", "command line")


def crash(display):
    redaction.register({"API_KEY": SECRET})
    raise KeyError(SECRET)


def die(display):
    os.kill(os.getpid(), signal.SIGKILL)


def test_the_child_has_telemetry_off_and_its_logs_and_progress_arrive_without_secrets(caplog, capfd, monkeypatch):
    monkeypatch.setenv("DO_NOT_TRACK", "0")
    assert run_in_child(report_environment, progress=True) == privacy.ENVIRONMENT
    assert os.environ["DO_NOT_TRACK"] == "0"
    assert caplog.record_tuples == [("rnowflow.test", logging.WARNING, "the key is <secret:API_KEY>")]
    stdout, stderr = capfd.readouterr()
    assert stdout == ""
    assert sorted(stderr.splitlines()) == ["Counting <secret:API_KEY> ...", "from a library"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workflow", "error", "message"),
    [
        (refuse, api.Refused, "^overrides: <secret:API_KEY> is wrong"),
        (crash, api.Failed, "KeyError: '<secret:API_KEY>'"),
        (die, api.Failed, "killed by SIGKILL"),
    ],
)
def test_errors_arrive_typed_and_without_secrets(workflow, error, message):
    with pytest.raises(error, match=message) as raised:
        run_in_child(workflow, progress=False)
    assert SECRET not in repr(raised.value)


@pytest.mark.slow
def test_a_script_in_an_event_loop_and_a_thread_keeps_its_state(tiny_model):
    caller = subprocess.run([sys.executable, "-c", CALLER, tiny_model], capture_output=True, text=True)
    assert caller.returncode == 0, caller.stderr
    assert json.loads(caller.stdout) == []
    assert "step 1/2" not in caller.stderr, "nobody is watching"


@pytest.mark.slow
def test_an_interrupt_saves_the_run_and_stop_raises_stopped(project, rnowflow):
    def interrupt(metrics):
        signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt) as raised:
        api.train(project, overrides=ENDLESS, on_step=interrupt)
    signal.signal(signal.SIGINT, previous)
    run = api.load_run()
    step = run.step
    assert run.state == "stopped"
    assert (run.dir / f"checkpoints/step-{step:06d}").is_dir()
    assert f"Stopped and saved after step {step}" in raised.value.__notes__[0]

    steps = []
    with ThreadPoolExecutor() as pool:
        resuming = pool.submit(api.resume, run, on_step=steps.append)
        wait_until(lambda: steps or resuming.done())
        (run.dir / ".stop").touch()
        with pytest.raises(api.Stopped) as stopped:
            resuming.result()
    assert stopped.value.run == run
    assert steps[0]["step"] == step + 1


@pytest.mark.slow
def test_the_child_dies_with_its_caller(project):
    script = f"import rnowflow; rnowflow.train({str(project)!r}, overrides={ENDLESS}, progress=True)"
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as caller:
        read_until(caller, "step ")
        children = psutil.Process(caller.pid).children(recursive=True)
        caller.kill()
    assert children
    wait_until(lambda: not any(is_running(child.pid) for child in children), 20)
    assert api.load_run().state == "failed"
