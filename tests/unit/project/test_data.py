import json
import random
import time
import tracemalloc
from dataclasses import replace

import pytest

from rnowflow.errors import MAX_PROBLEMS, Problems
from rnowflow.project import rows as rows_module
from rnowflow.project.dataset import Dataset
from rnowflow.project.entries import EntryRules
from rnowflow.project.rows import MAX_DEPTH, MAX_ROW_CHARACTERS
from tests.support.projects import jsonl, row

ROWS = [
    row("naïve 日本語 🙂 ${HOME} \u2028 \x85 ]},", metadata={"a": 1}),
    row('two\nlines "quoted" \\', metadata={"b": "x"}, variables={"v": [None, {"w": 1e-4}]}, other=3),
    row(""),
]
CLEAN = jsonl(ROWS)
GOOD = jsonl([row()])


@pytest.fixture
def load(tmp_path):
    def load(content):
        path, problems = tmp_path / "données.jsonl", Problems()
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Dataset(path, EntryRules(["letters"]), problems), problems

    return load


def test_rows_arrive_unchanged(load):
    data, _ = load(CLEAN)
    assert [entry.messages for entry in data] == [given["messages"] for given in ROWS]
    assert [entry.metadata for entry in data] == [{"a": 1}, {"b": "x"}, {}]
    assert data[1].variables == {"v": [None, {"w": 1e-4}]}


SAVED_AS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "concatenated-boms": b"".join(jsonl([given]).encode("utf-8-sig") for given in ROWS),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16-le": CLEAN.encode("utf-16-le"),
    "utf-16-be": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank-lines": "\n \n" + CLEAN.replace("\n", "\n\t\n"),
    "no-final-newline": CLEAN.rstrip("\n"),
    "escaped": "\n".join(map(json.dumps, ROWS)),
    "upper-case-roles": CLEAN.replace('"user"', '"USER"'),
    "array": json.dumps(ROWS),
    "indented-array": json.dumps(ROWS, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode("utf-16"),
    "indented-objects": "\n".join(json.dumps(given, indent=2) for given in ROWS),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_rows_read_the_same_however_they_were_saved(form, load):
    data, problems = load(SAVED_AS[form])
    assert not problems
    assert [replace(entry, line=0) for entry in data] == [replace(entry, line=0) for entry in load(CLEAN)[0]]


@pytest.mark.parametrize("seed", range(10))
def test_an_array_reads_the_same_wherever_its_chunks_are_cut(seed, load, monkeypatch):
    monkeypatch.setattr(rows_module, "_CHUNK", random.Random(seed).randint(3, 90))
    text = json.dumps(ROWS * 3, indent=1)
    data, problems = load(text)
    assert not problems
    assert [entry.messages for entry in data] == [given["messages"] for given in ROWS * 3]
    assert [entry.line for entry in data] == [n for n, line in enumerate(text.split("\n"), 1) if line == " {"]


def nested(levels):
    return json.dumps(row(metadata={"a": "NEST"})).replace('"NEST"', "[" * (levels - 2) + "]" * (levels - 2))


@pytest.mark.parametrize(
    ("broken", "expected"),
    [
        ('{"messages": [', "not valid JSON"),
        ("{'messages': []}", "double quotes"),
        (GOOD.strip() * 2, "extra data"),
        ("[1, 2]", "not a JSON object"),
        ('{"rewards": ["letters"]}', "`messages` is missing"),
        ('{"rewards": ["letters"], "rewards": []}', "'rewards' twice"),
        (GOOD.replace("hello", "caf\xe9").encode("cp1252"), "UTF-8"),
        (GOOD.replace("hello", "\\ud83d"), "surrogate"),
        (GOOD.replace('"hello"', "9" * 5000), "too many digits"),
        (GOOD.replace('"hello"', "5"), "no text"),
        (GOOD.replace('"hello"', '[{"type": "image_url"}]'), "names no image"),
        (GOOD.replace("user", "usr"), "did you mean 'user'"),
        (GOOD.replace("letters", "leters"), "did you mean 'letters'"),
        (GOOD.replace('["letters"]', '"letters"'), "list of names"),
        (GOOD.replace('["letters"]', "[]"), "no `rewards`"),
        (jsonl([row(metdata={})]), "did you mean 'metadata'"),
        (jsonl([row(metadata="x")]), "must be an object"),
        (jsonl([row(docker="local/nothing")]), "Dockerfile.nothing, which is missing"),
        (jsonl([row(docker_env={"A": []})]), "`docker_env` must map"),
        (jsonl([row(tools="a")]), "list of names"),
        (GOOD.replace('"hello"', '"", "tool_calls": [1]'), "malformed `tool_calls`"),
        (jsonl([row(tools=["a"])]), "unknown tool 'a'"),
        (nested(MAX_DEPTH + 1), f"limit of {MAX_DEPTH} levels"),
        (nested(10**6), f"limit of {MAX_DEPTH} levels"),
        (GOOD.replace("hello", "x" * 2 * MAX_ROW_CHARACTERS), "longer than the limit"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_row_is_named_by_line_quickly_and_the_rest_are_still_read(broken, expected, load):
    broken = broken if isinstance(broken, bytes) else broken.encode()
    started = time.process_time()
    data, problems = load(f"{GOOD}\n".encode() + broken.rstrip() + f"\n{GOOD}".encode())
    assert time.process_time() - started < 2
    (problem,) = problems.found
    assert problem.line == 3
    assert expected in str(problem)
    assert [entry.line for entry in data] == [1, 4]


def test_other_fields_may_resemble_known_ones(load):
    assert not load(jsonl([row(n_variables=2, reward=1, tool="x", messages_2=[])]))[1]


def test_a_row_at_the_nesting_limit_is_read(load):
    assert len(load(nested(MAX_DEPTH))[0]) == 1


@pytest.mark.parametrize(
    ("text", "line", "expected"),
    [
        (f'[\n{GOOD},\n{{"a": oops}},\n{GOOD}]', 4, "not valid JSON"),
        (f"[\n{GOOD}", 3, "never closed"),
        ('[{"a": "' + "x" * 2 * MAX_ROW_CHARACTERS, 1, "longer than the limit"),
        ("[" * 10**6, 1, "nests deeper"),
        ("[]", None, "no rows"),
        ("\n", None, "no rows"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_array_is_refused(text, line, expected, load):
    (problem,) = load(text)[1].found
    assert problem.line == line
    assert expected in problem.cause


def test_one_fault_in_many_rows_is_reported_once_and_counted(load):
    _, problems = load(GOOD.replace("letters", "leters") * (MAX_PROBLEMS + 5))
    assert len(problems) == MAX_PROBLEMS + 5
    assert len(str(problems).splitlines()) == 4
    assert "also on line 2, 3, 4" in str(problems)


@pytest.mark.slow
@pytest.mark.parametrize("join", [jsonl, json.dumps])
def test_rows_are_not_held_in_memory(join, tmp_path):
    path = tmp_path / "many.jsonl"
    path.write_text(join([row("x" * 200)] * 20_000))
    tracemalloc.start()
    data = Dataset(path, EntryRules(["letters"]), Problems())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(data) == 20_000
    assert peak < path.stat().st_size / 5


def test_a_split_is_disjoint_whole_and_seeded(load):
    data, _ = load(GOOD * 50)
    train, held_out = ([entry.index for entry in part] for part in data.split(10, seed=0))
    assert (len(held_out), sorted(train + held_out)) == (10, list(range(50)))
    assert held_out == [entry.index for entry in data.split(10, seed=0)[1]]
    assert held_out != [entry.index for entry in data.split(10, seed=1)[1]]
