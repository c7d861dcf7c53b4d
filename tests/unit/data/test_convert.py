"""`data convert` and `data stats`."""
# ruff: noqa: F811

import bz2
import csv
import gzip
import io
import lzma
import tracemalloc
from datetime import date
from pathlib import Path

import openpyxl
import pyarrow
import pytest

from rnowflow.data.columns import Columns
from rnowflow.data.sources import Source
from rnowflow.registry import registry
from rnowflow.workflows import conversion
from tests.support.converting import convert, read, text_message  # noqa: F401
from tests.support.projects import jsonl, row, write_project

QUESTION_TURN, ANSWER_TURN = text_message("user", "2+2?"), text_message("assistant", "4")
SHAPES = {
    "Alpaca": {"instruction": "2+2?", "input": "", "output": "4"},
    "ShareGPT": {"conversations": [{"from": "human", "value": "2+2?"}, {"from": "gpt", "value": "4"}]},
    "OpenAI chat": {"messages": [QUESTION_TURN, ANSWER_TURN]},
    "prompt/completion": {"prompt": [QUESTION_TURN], "completion": [ANSWER_TURN]},
    "question and answer": {" Question": "2+2?", "ANSWER": 4},
    "verl": {"prompt": [QUESTION_TURN], "reward_model": {"style": "rule", "ground_truth": "4"}},
}


@pytest.mark.parametrize("name", ["data.jsonl", "data.parquet"])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_is_recognised(shape, name, convert):
    assert convert([SHAPES[shape]], name=name) == [{"messages": [QUESTION_TURN, ANSWER_TURN]}]
    assert f" as {shape}," in convert.result.out
    expected = {"messages": [QUESTION_TURN], "rewards": ["exact_match"], "metadata": {"answer": "4"}}
    assert convert([SHAPES[shape]], "--for", "rl", name=name) == [expected]


def test_gsm8k_teaches_its_working_and_rewards_its_number(convert):
    record = {"question": "2+2?", "answer": "Two and two.\n#### 4", "level": 1}
    assert convert([record], name="a.json")[0]["messages"][1]["content"] == record["answer"]
    (converted,) = convert([record], "--reward", "math", "--system", "Be brief.", name="a.json")
    assert converted["messages"] == [text_message("system", "Be brief."), QUESTION_TURN]
    assert (converted["rewards"], converted["metadata"]) == (["math"], {"level": 1, "answer": "4"})


def test_alpacas_input_and_history_and_sharegpts_calls(convert):
    alpaca = {"instruction": "Add.", "input": "2, 2", "output": "4", "history": [["Hi", "Hello"]], "system": "Sum"}
    contents = [message["content"] for message in convert([alpaca], name="a.jsonl")[0]["messages"]]
    assert contents == ["Sum", "Hi", "Hello", "Add.\n\n2, 2", "4"]

    turns = {
        "human": "2+2?",
        "function_call": '{"name": "add", "arguments": {"a": 2}}',
        "observation": "4",
        "gpt": "4",
    }
    shared = {
        "conversations": [{"from": speaker, "value": text} for speaker, text in turns.items()],
        "tools": '[{"name": "add"}]',
    }
    (converted,) = convert([shared], name="a.jsonl")
    _, call, result, _ = converted["messages"]
    assert call["tool_calls"][0]["function"] == {"name": "add", "arguments": '{"a": 2}'}
    assert (result["role"], result["tool_call_id"]) == ("tool", call["tool_calls"][0]["id"])
    assert converted["tools"] == [{"type": "function", "function": {"name": "add"}}]


def test_a_tables_columns_become_metadata_without_its_nulls(convert):
    records = [
        {"prompt": "a", "extra": {"a": 1}, "day": date(2020, 1, 2), "scan": b"\x00"},
        {"prompt": "b", "extra": {"b": "x"}},
    ]
    metadata = [converted["metadata"] for converted in convert(records, "--reward", "judge", name="a.parquet")]
    assert metadata == [{"extra": {"a": 1}, "day": "2020-01-02"}, {"extra": {"b": "x"}}]
    assert "scan" in convert.result.err
    assert "2 rows have no answer" in convert.result.err


def test_a_data_set_is_streamed_by_the_hubs_library(rnowflow):
    Path("set").mkdir()
    for split in ("train", "test"):
        Path(f"set/{split}.jsonl").write_text(jsonl({"text": f"{split} {n}"} for n in range(5)))
    rnowflow("data", "convert", "set", "--for", "midtrain", "--split", "test", "--max-rows", 2)
    assert read() == [{"text": "test 0"}, {"text": "test 1"}]
    assert "--split" in rnowflow("data", "convert", "set", "--split", "dev", "--force", status=2).err


def test_a_data_sets_own_test_split_is_held_out_whole(rnowflow):
    Path("set").mkdir()
    for split, numbers in {"train": range(5), "test": range(4, 7)}.items():
        Path(f"set/{split}.jsonl").write_text(jsonl({"question": f"q{n}", "answer": n} for n in numbers))
    result = rnowflow("data", "convert", "set", "--reward", "math", "--eval-split", "test")
    golds = [
        [converted["metadata"]["answer"] for converted in read(name)] for name in ("train.jsonl", "eval.jsonl")
    ]
    assert golds == [list("0123"), list("456")]
    assert "1 training rows are left out" in result.err


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, pyarrow.Codec("zstd").compress])
def test_a_compressed_file_is_read_and_its_lines_are_named(compress, convert):
    content = bytes(compress((jsonl([SHAPES["Alpaca"]]) + "{oops\n").encode()))
    assert convert(content, "--skip-bad", name="a.jsonl.gz") == [{"messages": [QUESTION_TURN, ANSWER_TURN]}]
    assert "a.jsonl.gz:2: " in convert.result.err
    assert "can't be decompressed" in convert(content[:-12], name="a.jsonl.gz", status=2)


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for cells in rows:
            sheet.append(cells)
    book["Quiz"]["B4"].number_format, book["Quiz"]["B5"].number_format = "0.0%", "000"
    book.save(content := io.BytesIO())
    return content.getvalue()


def test_a_workbooks_cells_are_read_as_they_are_meant(convert):
    answers = {0.07: "7%", 7: "007", 0.1 + 0.2: "0.3", 5.0: "5", date(2020, 1, 2): "2020-01-02", "a\nb": "a\nb"}
    quiz = [["Our quiz"], [], ["Question", "Answer"], *(["Why?", answer] for answer in answers)]
    rows = convert(workbook(Notes=[["Read me"]], Quiz=quiz), name="a.xlsx")
    assert [converted["messages"][1]["content"] for converted in rows] == list(answers.values())

    content = workbook(Quiz=[*quiz, ["Why?", "#DIV/0!"]], More=[["question", "answer"], ["2+2?", 4]])
    assert "--sheet" in convert(content, name="a.xlsx", status=2)
    assert convert(content, "--sheet", "More", name="a.xlsx") == [{"messages": [QUESTION_TURN, ANSWER_TURN]}]
    assert "a.xlsx:10: `Answer` holds a spread" in convert(content, "--sheet", "Quiz", name="a.xlsx", status=2)


def test_a_text_file_is_a_document_for_midtraining(convert, rnowflow):
    text = "\n\n".join(f'Text, "quoted; café {n},\n  and indented.' for n in range(1000))
    windows_text = text.replace("\n", "\r\n").encode("utf-16")
    for content, flags in ((text, []), (windows_text, []), (text.encode("cp1252"), ["--encoding", "cp1252"])):
        pieces = [chunk["text"] for chunk in convert(content, "--for", "midtrain", *flags, name="book.txt")]
        assert (len(pieces), "\n\n".join(pieces)) == (3, text)
    assert convert("id\ttext\n1\tHi\n", "--for", "midtrain", name="table.txt") == [{"text": "Hi"}]

    Path("notes").mkdir()
    Path("notes/a.md").write_text("One\n\nTwo\n")
    rnowflow("data", "convert", "notes", "--for", "midtrain", "--force")
    assert read() == [{"text": "One\n\nTwo"}]


TABLE = [["Question", "Answer"], ['Café, or "thé"; why?', "007"], ["Two\nlines", "1,5"]]


def table(delimiter=",", rows=TABLE, **options):
    csv.writer(text := io.StringIO(), delimiter=delimiter, **options).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        table(),
        table(";"),
        table("\t").encode("utf-16"),
        table(quoting=csv.QUOTE_ALL, lineterminator="\r").encode("utf-8-sig"),
        "sep=|\r\n" + table("|"),
        "Our questions, March\n\n" + table(";"),
        table(rows=[["", *message, "", ""] for message in [[""] * 2, *TABLE, [""] * 2]]) + "\x1a",
        table(rows=TABLE[:2]) + "\ufeff" + table(rows=TABLE[::2]),
    ],
    ids=["plain", "european", "unicode text", "mac", "sep", "title", "empty cells", "two files joined"],
)
def test_a_csv_reads_the_same_however_it_was_saved(content, convert):
    assert [[message["content"] for message in converted["messages"]] for converted in convert(content)] == TABLE[
        1:
    ]


@pytest.mark.parametrize(
    ("encoding", "rows", "line"),
    [
        ("cp1252", TABLE, 2),
        ("shift_jis", [TABLE[0], ["1+1?", "2"], ["日本の首都は?", "東京"]], 3),
        ("cp1251", [[*TABLE[0], "Тема"], ["или", "нет", ""]], 1),
    ],
)
def test_a_legacy_encoding_is_never_guessed(encoding, rows, line, convert):
    content = table(";", rows).encode(encoding)
    refusal = convert(content, status=2)
    assert f"data.csv:{line}: " in refusal
    assert "bytes that are not valid in the encoding utf-8" in refusal
    assert "--encoding cp1252" in refusal
    assert not Path("train.jsonl").exists()
    assert convert(content, "--encoding", encoding) == convert(table(rows=rows))


def test_utf_16_that_is_also_valid_utf_8_is_not_misread(convert):
    content, flags = "или нет".encode("utf-16-le"), ["--for", "midtrain"]
    assert "NUL bytes" in convert(content, *flags, name="a.txt", status=2)
    assert convert(content, *flags, "--encoding", "utf-16-le", name="a.txt") == [{"text": "или нет"}]


@pytest.mark.parametrize(
    ("encoding", "cause"),
    [("utf-16", "not in the encoding utf-16"), ("hex", "no encoding"), ("ansi?", "no encoding")],
)
def test_a_wrong_encoding_is_refused(encoding, cause, convert):
    assert cause in convert(table(), "--encoding", encoding, status=2)


def test_the_workflow_returns_a_result_and_prints_nothing(tmp_path, capfd):
    (tmp_path / "quiz.csv").write_text("question,answer\n2+2?,4\n3+3?,\n")
    arguments = (
        Source(str(tmp_path / "quiz.csv")),
        Columns(),
        conversion.resolve_target(tmp_path, dataset_type="rl"),
    )
    with pytest.raises(conversion.UnusableRows, match=r"quiz\.csv:3: `answer` is empty"):
        conversion.convert(*arguments)
    result = conversion.convert(*arguments, skip_bad=True)
    assert (result.train_rows, result.skipped, result.eval_file, result.rewards) == (1, 1, None, ["exact_match"])
    assert read(result.train_file) == [result.example]
    assert "1 rows are left out" in result.warnings[0]
    assert capfd.readouterr() == ("", "")


def test_a_reward_is_known_by_what_it_declares_and_not_by_its_name(convert, monkeypatch):
    offers = registry().offers["reward"]
    monkeypatch.setitem(registry().offers, "reward", {"same": offers["exact_match"], "final": offers["math"]})
    assert convert("question,answer\n2+2?,4", "--for", "rl")[0]["rewards"] == ["same"]
    assert "--reward final finds the answer" in convert.result.out
    assert convert("question,answer\n2+2?,So #### 4", "--for", "rl")[0]["rewards"] == ["final"]
    essay = f"question,answer\nWhy?,{'because ' * 20}"
    assert "no reply would equal it" in convert(essay, "--reward", "final", status=2)
    assert len(convert(essay, "--reward", "same")) == 1


def test_columns_and_encodings_can_be_named(convert):
    content = "Вопрос;Ответ\nили;нет\n".encode("cp1251")
    assert "--prompt COLUMN" in convert(content, "--encoding", "cp1251", status=2)
    named = "--encoding", "cp1251", "--answer", "ответ", "--prompt"
    assert convert(content, *named, "Вопрос")[0]["messages"][1]["content"] == "нет"
    assert "did you mean 'Вопрос'" in convert(content, *named, "Вопро", status=2)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("a, b,c", "more cells"),
        ("a,", "`answer` is empty"),
        ("a,#N/A", "spreadsheet's error"),
        ("a,\udcff", "encoding"),
    ],
)
def test_a_bad_row_is_named_and_never_dropped_silently(bad, cause, convert):
    content = f'question,answer\n"é\n?",b\n{bad}\nc,d\n'.encode(errors="surrogateescape")
    refusal = convert(content, status=2)
    assert "data.csv:4: " in refusal
    assert cause in refusal
    assert not Path("train.jsonl").exists()
    assert len(convert(content, "--skip-bad")) == 2
    assert "data.csv:4: " in convert.result.err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('question,answer\n"a,b\nc,d\n', "data.csv:2: the row is not valid CSV"),
        ("question,Question\na,b", "two columns"),
        (b"PK\x03\x04", "workbook"),
        (b"PAR1 cut", "as Parquet"),
        ("question,answer\n", "has no rows"),
        ("", "has no rows"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused(content, cause, convert):
    assert cause in convert(content, status=2)


def test_held_out_rows_share_no_prompt_with_the_rest(convert):
    content = table(rows=[TABLE[0], *([f"{word} {n}", "x"] for n in range(50) for word in ("Say", "say "))])
    trained, held_out = convert(content, "--held-out", 0.2), read("eval.jsonl")
    assert (len(trained), len(held_out)) == (80, 20)
    numbers = [
        {converted["messages"][0]["content"].split()[1] for converted in side} for side in (trained, held_out)
    ]
    assert not numbers[0] & numbers[1]
    assert len(convert(content + "the same,x\r\n" * 400, "--held-out", 0.1)) == 450
    assert "leaves no prompt" in convert(content, "--held-out", 100, status=2)


def test_only_a_templates_own_rows_are_replaced_unasked(rnowflow):
    rnowflow("init", "-t", "blank")
    Path("faq.csv").write_text(table(rows=[TABLE[0], *([n, n] for n in range(30))]))
    assert "for rl, scored by matches" in rnowflow("data", "convert", "faq.csv").out
    assert [rnowflow("check", "--json").json[key] for key in ("entries", "held_out")] == [27, 3]
    assert "--force" in rnowflow("data", "convert", "faq.csv", status=2).err
    assert "is the source too" in rnowflow("data", "convert", "train.jsonl", "--force", status=2).err


def test_rows_are_not_held_in_memory(rnowflow):
    Path("big.csv").write_text(table(rows=[TABLE[0], *([f"{n} {'x' * 10_000}", n] for n in range(800))]))
    rnowflow("data", "convert", "big.csv", "--max-rows", 1)
    tracemalloc.start()
    rnowflow("data", "convert", "big.csv", "--force")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < Path("big.csv").stat().st_size / 3


def test_stats_count_tokens_duplicates_and_overlap(rnowflow, tmp_path, tiny_model):
    held_out = {"eval.jsonl": jsonl([row("new"), row("X" * 9)])}
    write_project(tmp_path, tiny_model, rows=[row("x" * n) for n in (1, 9, 9, 99)], files=held_out)
    stats = rnowflow("data", "stats", "--json", "rollout.max_context_window=50").json
    assert stats["train"]["tokens"] == {"prompt": {"min": 20, "median": 28, "p95": 118, "max": 118}}
    assert [stats["train"][key]["lines"] for key in ("duplicates", "too_long")] == [[3], [4]]
    assert stats["overlap"] == {"count": 1, "lines": [2]}
    assert "also trained on: 1 (line 2)" in rnowflow("data", "stats").out

    write_project(
        tmp_path, tiny_model, rows=[{"messages": [text_message("user", "x"), text_message("assistant", "xxx")]}]
    )
    tokens = rnowflow("data", "stats", "algo=sft", "data.eval_file=false", "--json").json["train"]["tokens"]
    assert (tokens["row"]["max"], tokens["taught"]["max"]) == (24, 4)


def test_a_reply_stays_out_of_the_prompt_and_is_taught_once(convert):
    record = {"problem": "2+2?", "solution": "four", "messages": [QUESTION_TURN, ANSWER_TURN]}
    assert convert([record], name="a.jsonl")[0]["messages"] == [QUESTION_TURN, ANSWER_TURN]
    assert "left out: problem" in convert.result.err
    (asked,) = convert([record], "--for", "rl", name="a.jsonl")
    assert (asked["messages"], asked["metadata"]["answer"]) == ([QUESTION_TURN], "four")


def test_no_part_of_a_text_is_lost(convert):
    record = {"instruction": "def f():\n", "context": 0, "response": "    return 1\n", "system_prompt": "Code."}
    contents = [converted["content"] for converted in convert([record], name="a.jsonl")[0]["messages"]]
    assert contents == ["Code.", "def f():\n\n\n0", "    return 1\n"]


def test_what_only_looks_like_a_header_a_cell_or_a_tool_is_refused(convert):
    assert "--prompt COLUMN" in convert("ticket,kind\nGood,praise\nIt crashes,problem\nWhy,question\n", status=2)
    assert "more cells" in convert("question,answer,,\nTwo colours?,red, blue,\n", status=2)
    record = {"question": "a", "answer": "b", "tools": [{"type": "web_search"}]}
    assert "`tools` must be" in convert([record], "--for", "rl", name="a.jsonl", status=2)


def test_a_projects_own_files_and_split_are_respected(rnowflow):
    Path("config.yml").write_text("data: {train_file: rows/mine.jsonl, val_split: 0.1}")
    Path("faq.csv").write_text(table(rows=[TABLE[0], *([n, n] for n in range(30))]))
    rnowflow("data", "convert", "faq.csv")
    assert (len(read("rows/mine.jsonl")), Path("eval.jsonl").exists()) == (30, False)
