import asyncio
import datetime
import functools
import importlib
import json
import shutil
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from rnowflow import Unavailable, reward, tool, trl_reward
from rnowflow.errors import Refused
from rnowflow.project.inline import write_project, write_rewards
from rnowflow.project.load import load_project
from rnowflow.project.penalties import is_penalty
from rnowflow.project.pickling import pickle_functions
from rnowflow.project.transfer import relocated
from rnowflow.usercode.client import UserCodeError

CONFIG = {"model": {"path": "some/model"}, "tracker": {"name": "none"}}
ROWS = [{"prompt": "What is 2 + 2?", "answer": "4"}]
MESSAGES = [{"role": "user", "content": "What is 2 + 2?"}, {"role": "assistant", "content": "4"}]
KEY = "sk-" + "q7Zr2LmX9vB4nT6yHc1W"


def write(folder, rows=ROWS, config=CONFIG, **options):
    write_project(folder, rows=rows, config=config, **options)
    return folder


def written_rows(folder, name="train.jsonl"):
    return [json.loads(line) for line in (folder / name).read_text().splitlines()]


def ask(functions, requests):
    """Send each request to one worker, and return its replies or errors."""

    async def ask_all():
        worker, _ = await functions.worker.start()
        replies = []
        for request in requests:
            try:
                replies.append(await worker.ask({"seed": 0, **request}, 60))
            except (UserCodeError, Unavailable) as error:
                replies.append(error)
        await worker.kill()
        return replies

    return asyncio.run(ask_all())


def scores(project):
    entry = project.train[0]
    request = {"do": "score", "metadata": entry.metadata, "variables": entry.variables, "messages": MESSAGES}
    replies = ask(project.rewards, [request | {"name": name} for name in project.rewards.defined])
    results = [reply["score"] if isinstance(reply, dict) else reply for reply in replies]
    return dict(zip(project.rewards.defined, results, strict=True))


def test_every_kind_of_callable_is_a_reward(tmp_path):
    bonus = 0.25

    @reward(weight=0.5, timeout=7)
    def scaled(args, messages, factor=1):
        return factor * bonus

    async def waits(args, messages):
        await asyncio.sleep(0)
        return float(args.metadata["answer"] == messages[-1]["content"])

    def too_long(args, messages):
        return -0.5 * len(messages)

    def correct(completions, answer, **columns):
        return [float(completion == gold) for completion, gold in zip(completions, answer, strict=True)]

    class Grader:
        def __call__(self, args, messages):
            return 3

        def method(self, args, messages):
            return 4

    rewards = [functools.partial(scaled, factor=8), waits, lambda args, messages: bonus, too_long]
    rewards += [trl_reward(correct), Grader(), Grader().method, "exact_match"]
    project = load_project(write(tmp_path / "inline", rewards=rewards))

    expected = {"scaled": 2, "waits": 1, "reward_3": 0.25, "too_long": -1, "correct": 1, "Grader": 3, "method": 4}
    assert scores(project) == expected
    assert project.train[0].rewards == [*expected, "exact_match"]
    assert (project.rewards.defined["scaled"].weight, project.rewards.defined["scaled"].timeout) == (0.5, 7)
    assert is_penalty("too_long", project.rewards.sources)
    assert not vars(waits)


@pytest.mark.slow
def test_a_reward_from_an_installed_package(tmp_path):
    from trl.rewards import think_format_reward

    rewards = {"format": reward(weight=0.1)(trl_reward(think_format_reward))}
    project = load_project(write(tmp_path / "inline", [{"prompt": MESSAGES[:1]}], rewards=rewards))
    assert (scores(project), project.rewards.defined["format"].weight) == ({"format": 0}, 0.1)


def test_a_reward_in_trls_form_needs_the_adapter(tmp_path):
    with pytest.raises(Refused, match=r"^the reward reward_1 has TRL's form"):
        load_project(write(tmp_path / "inline", rewards=lambda completions, **columns: [1]))


def test_tools_keep_their_schemas_and_hide_bound_arguments(tmp_path):
    @tool(timeout=3)
    def lookup(day: "datetime.date", table: dict) -> str:
        """Look up a day."""
        return table[day.year]

    tools = {"calendar": functools.partial(lookup, table={2020: "leap"})}
    project = load_project(write(tmp_path / "inline", rewards="exact_match", tools=tools))

    (schema,) = project.tools.schemas(None)
    assert (schema["function"]["name"], schema["function"]["description"]) == ("calendar", "Look up a day.")
    assert schema["function"]["parameters"]["properties"] == {"day": {"type": "string", "format": "date"}}
    call = {"do": "call", "name": "calendar", "arguments": {"day": "2020-01-01"}, "hidden": {}}
    assert ask(project.tools, [call])[0]["text"] == "leap"


NOTEBOOK = """
from __future__ import annotations
import dataclasses, enum, functools, sys
from pathlib import Path
import helper
from rewards import from_file
from rnowflow import Unavailable
from rnowflow.project.inline import write_project

SCALE = 10

@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

def uses_globals(args, messages):
    return SCALE * helper.one() + fibonacci(10)

def imports_late(args, messages):
    from package import late
    return late.VALUE

def outage(args, messages):
    raise Unavailable("down")

class Colour(enum.Enum):
    RED = "red"

@dataclasses.dataclass
class Pen:
    colour: Colour

def draw(pen: Pen):
    return pen.colour.name

functions = {"rewards": [uses_globals, imports_late, from_file, outage], "tools": [draw]}
write_project(Path(sys.argv[1]), rows=[{"prompt": "hi"}], config={"model": {"path": "a/b"}}, **functions)
"""


def test_the_project_outlives_its_notebook_and_its_folder(tmp_path):
    notebook = tmp_path / "notebook"
    (notebook / "package").mkdir(parents=True)
    files = {
        "one.txt": "1",
        "helper.py": "ONE = int(open('one.txt').read())\ndef one():\n    return ONE\n",
        "rewards.py": "def from_file(args, messages):\n    return 5\n",
        "package/late.py": "from .base import VALUE\n",
        "package/base.py": "VALUE = 7\n",
    }
    for name, text in files.items():
        (notebook / name).write_text(text)
    subprocess.run([sys.executable, "-c", NOTEBOOK, tmp_path / "inline"], cwd=notebook, check=True)
    shutil.rmtree(notebook)

    project = load_project(tmp_path / "inline")
    project = relocated(project, (tmp_path / "inline").rename(tmp_path / "elsewhere"))
    results = scores(project)
    assert isinstance(results.pop("outage"), Unavailable)
    assert results == {"uses_globals": 65, "imports_late": 7, "from_file": 5}
    assert "package.base" in project.rewards.sources
    call = {"do": "call", "name": "draw", "arguments": {"pen": {"colour": "red"}}, "hidden": {}}
    assert ask(project.tools, [call])[0]["text"] == "RED"


def test_a_traceback_shows_the_line_that_failed(tmp_path):
    def broken(args, messages):
        return [1 / len(message.get("missing", "")) for message in messages]

    error = scores(load_project(write(tmp_path / "inline", rewards=broken)))["broken"]
    assert 'return [1 / len(message.get("missing", ""))' in str(error)


def test_the_files_depend_on_the_functions_and_not_on_their_cell(tmp_path):
    def files(name, cell, limit):
        scope = {"__name__": "__main__", "LIMIT": limit}
        exec(compile(cell, f"/tmp/kernel/{name}.py", "exec"), scope)
        return {path.name: path.read_bytes() for path in write(tmp_path / name, rewards=scope["short"]).iterdir()}

    cell = "def short(args, messages):\n    return len(messages) < LIMIT\n"
    first = files("first", cell, 3)
    assert files("second", "\n\n" + cell, 3) == first
    assert files("third", cell, 4)["rewards.py"] != first["rewards.py"]


def test_a_captured_secret_is_saved_by_name_only(tmp_path, monkeypatch):
    from os import environ

    monkeypatch.setenv("GRADER_API_KEY", KEY)
    headers = {"Authorization": f"Bearer {KEY}", "raw": KEY.encode()}

    def graded(args, messages):
        key = environ["GRADER_API_KEY"]
        return headers == {"Authorization": f"Bearer {key}", "raw": key.encode()}

    folder = write(tmp_path / "inline", rewards=graded)
    assert not any(KEY.encode() in path.read_bytes() for path in folder.iterdir())
    project = load_project(folder)
    assert project.secrets == {"GRADER_API_KEY": KEY}
    assert scores(project) == {"graded": 1}

    monkeypatch.delenv("GRADER_API_KEY")
    with pytest.raises(Refused, match="GRADER_API_KEY is not set"):
        load_project(folder)


class Grader:
    def __init__(self, api_key):
        self.api_key = api_key

    def __call__(self, args, messages): ...


def test_a_key_is_refused_wherever_a_function_holds_it(tmp_path):
    key, header = "Xk29vLq84" + "ZtR07mBn3Yw", "Bearer sk-proj-" + "Lq84ZtR07mBn3YwXk29v"

    def with_default(args, messages, api_key=key): ...

    partial = functools.partial(lambda args, messages, api_key: 1, api_key=key)
    for function in (with_default, partial, Grader(key), lambda args, messages: header):
        with pytest.raises(Refused, match="holds a secret"):
            write(tmp_path / "inline", rewards=function)


def test_a_row_that_holds_a_secret_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADER_API_KEY", KEY)
    with pytest.raises(Refused, match=r"rows\[1\]: the row holds the value of GRADER_API_KEY"):
        write(tmp_path / "inline", rows=[*ROWS, {"prompt": "Hi", "token": KEY}], rewards="math")


def test_threads_can_pickle_the_same_local_module(tmp_path, monkeypatch):
    (tmp_path / "shared_helpers.py").write_text(
        "TABLE = [[n] for n in range(20_000)]\ndef score(a, m): return TABLE"
    )
    monkeypatch.syspath_prepend(tmp_path)
    functions = {"score": importlib.import_module("shared_helpers").score}
    with ThreadPoolExecutor(4) as pool:
        assert (
            len({len(pickled.data) for pickled in pool.map(pickle_functions, ["reward"] * 8, [functions] * 8)})
            == 1
        )


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [('python="3', 'python="2', "saved by Python 2"), ('sha256="', 'sha256="0', "has changed")],
)
def test_a_pickle_that_does_not_match_is_not_loaded(tmp_path, old, new, cause):
    module = write(tmp_path / "inline", rewards=lambda args, messages: 1) / "rewards.py"
    module.write_text(module.read_text().replace(old, new))
    with pytest.raises(Refused, match=cause):
        load_project(module.parent)


def holding(value):
    def helper():
        return value

    return lambda args, messages: helper()


def holding_a_password(password):
    return lambda args, messages: password


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rewards": holding(threading.Lock())}, "the reward reward_1 uses `value`, which can't be pickled"),
        ({"rewards": trl_reward(holding(sqlite3.Connection.__new__(sqlite3.Connection)))}, "uses `value`"),
        ({"rewards": holding(KEY)}, "holds a secret"),
        ({"rewards": holding_a_password("x9Kq2mZ7pw")}, "the variable `password`"),
        ({"rewards": [holding, holding]}, "two rewards are named holding"),
        ({"rewards": ["exact_macth"]}, "did you mean 'exact_match'"),
        ({"rewards": [3]}, "type int, which isn't a reward"),
        ({"rewards": reward(sandbox=True)(holding(1))}, "a sandbox can't load"),
        ({"tools": [lambda text: text]}, "a tool can't be named '<lambda>'"),
        ({"rows": [*ROWS, {"prompt": "a", "day": datetime.date.min}]}, r"rows\[1\]: the column 'day' .* date"),
        ({"eval_rows": [{"prompt": "\ud800"}]}, r"eval_rows\[0\]: the column 'messages'"),
        ({"rows": [{"question": "a"}]}, r"no `messages` or `prompt` \(its columns: question\)"),
        ({"rows": [{"prompt": 3}]}, "`prompt` has the type int"),
        ({"rows": ["a"]}, "the row has the type str"),
        ({"rows": [{"prompt": "a", "image": "gone.png"}]}, r"rows\[0\]: the image 'gone.png' is not a file"),
        ({"rows": []}, "rows is empty"),
        ({"rows": {"train": ROWS}}, "rows is a mapping"),
        ({"rows": "train.jsonl"}, "rows has the type str"),
        ({"config": {"seed": object()}}, "can't be written to config.yml"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, options, cause):
    with pytest.raises(Refused, match=cause) as refusal:
        write(tmp_path / "inline", **options)
    assert KEY not in str(refusal.value)
    assert not list(tmp_path.glob("inline/*"))


def test_rewards_can_be_replaced(tmp_path):
    folder = write(tmp_path / "inline", rewards={"math": lambda args, messages: 2})
    assert write_rewards(folder, {"math": lambda args, messages: 3}) == ["math"]
    assert scores(load_project(folder)) == {"math": 3}
    assert write_rewards(folder, ["math"]) == ["math"]
    assert not list(folder.glob("rewards.*"))


def test_a_folder_with_files_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(Refused, match="not empty"):
        write(tmp_path)
    assert (tmp_path / "notes.txt").exists()


def test_columns_become_metadata(tmp_path):
    rows = [
        {"prompt": MESSAGES[:1], "answer": "4", "completion": "ignored"},
        {"messages": MESSAGES[:1], "answer": "4", "metadata": {"pattern": "4"}, "rewards": ["regex"]},
    ]
    folder = write(tmp_path / "inline", iter(rows), eval_rows=ROWS, rewards=["math"])
    assert written_rows(folder) == [
        {"messages": MESSAGES[:1], "rewards": ["math"], "metadata": {"answer": "4", "completion": "ignored"}},
        {"messages": MESSAGES[:1], "rewards": ["regex"], "metadata": {"answer": "4", "pattern": "4"}},
    ]
    assert load_project(folder).held_out[0].variables == {"prompt_format": "text"}
    assert "metadata" not in rows[0]


@pytest.mark.parametrize(
    ("row", "dataset_type"),
    [
        ({"prompt": "What is 2 + 2?", "completion": "4"}, "sft"),
        ({"prompt": MESSAGES[:1], "completion": MESSAGES[1:]}, "sft"),
        ({"messages": MESSAGES}, "sft"),
        ({"text": "Two and two make four."}, "midtrain"),
    ],
)
def test_rows_with_text_to_learn_are_supervised(tmp_path, row, dataset_type):
    project = load_project(write(tmp_path / "inline", [row]))
    assert project.dataset_type == dataset_type
    assert project.train[0].messages == (MESSAGES if dataset_type == "sft" else [])


def saved_images(folder):
    parts = [part for row in written_rows(folder) for part in row["messages"][0]["content"]]
    return [Image.open(folder / part["image_url"]["url"]).convert("RGB") for part in parts if "image_url" in part]


def test_images_are_copied_into_the_project(tmp_path):
    red = Image.new("RGB", (4, 4), "red")
    red.save("red.png")
    parts = [{"type": "text", "text": "Colour?"}, {"type": "image_url", "image_url": {"url": "red.png"}}]
    rows = [
        {"messages": [{"role": "user", "content": parts}]},
        {"prompt": "Colour?", "image": red.convert("CMYK")},
    ]
    folder = write(tmp_path / "inline", rows, rewards="exact_match")
    (tmp_path / "red.png").unlink()

    assert len(load_project(folder).train) == 2
    assert [image.tobytes() for image in saved_images(folder)] == [red.tobytes()] * 2
    assert parts[1]["image_url"] == {"url": "red.png"}


@pytest.mark.slow
def test_a_dataset_with_images_and_arrays(tmp_path):
    import datasets

    blue = Image.new("RGB", (4, 4), "blue")
    prompt = [{"role": "user", "content": [{"type": "text", "text": "Colour?"}, {"type": "image"}]}]
    dataset = datasets.Dataset.from_list([{"prompt": prompt, "images": [blue], "answer": [1, 2]}])
    dataset = dataset.with_format("numpy", columns=["answer"], output_all_columns=True)
    folder = write(tmp_path / "inline", dataset, rewards="exact_match")

    assert load_project(folder).train[0].metadata == {"answer": [1, 2]}
    assert [image.tobytes() for image in saved_images(folder)] == [blue.tobytes()]
