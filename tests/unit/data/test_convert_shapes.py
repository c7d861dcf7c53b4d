"""`data convert` makes a row that can be answered and graded, or refuses with the flag to add.

The records are written here, in the layouts of the public data sets that they are named after.
"""
# ruff: noqa: F811

import json
from pathlib import Path

import pytest
from PIL import Image

from rnowflow import RewardArgs
from rnowflow.project.images import inline_images
from rnowflow.registry import registry
from tests.support.converting import convert, text_message  # noqa: F401

FRUIT = "Which is a fruit?"
OPTIONS = ["stone", "pear", "iron"]
LETTERED = f"{FRUIT}\n\nA. stone\nB. pear\nC. iron\n\nAnswer with the letter of the correct choice."
HI, HELLO = text_message("user", "Hi"), text_message("assistant", "Hello")
WORKING = r"Half of one is $\boxed{\frac{1}{2}}$."
HALF = r"\frac{1}{2}"


@pytest.fixture
def rows(convert):
    return lambda records, *flags, **options: convert(records, *flags, name="a.jsonl", **options)


def grade(row, reply):
    (name,) = row["rewards"]
    return (
        registry()
        .offers["reward"][name]
        .part()
        .score(RewardArgs(row["metadata"]), [text_message("assistant", reply)])
    )


MULTIPLE_CHOICE = {
    "MMLU": [{"question": FRUIT, "choices": OPTIONS, "answer": n} for n in (1, 0)],
    "from 1": [{"question": FRUIT, "choices": OPTIONS, "answer": n} for n in ("2", "3")],
    "MMLU-Pro": [{"question": FRUIT, "options": OPTIONS, "answer": "B", "answer_index": 1, "cot_content": ""}],
    "ARC": [{"question": FRUIT, "choices": {"text": OPTIONS, "label": ["1", "2", "3"]}, "answerKey": "2"}],
    "ARC nested": [
        {
            "question": {"stem": FRUIT, "choices": [{"label": "ABC"[n], "text": OPTIONS[n]} for n in range(3)]},
            "answerKey": "B",
        }
    ],
    "AQuA": [{"question": FRUIT, "options": ["A)stone", "B)pear", "C)iron"], "correct": "B"}],
    "MedQA": [{"question": FRUIT, "options": dict(zip("ABC", OPTIONS, strict=True)), "answer": "pear"}],
    "C-Eval": [{"question": FRUIT, "A": "stone", "B": "pear", "C": "iron", "D": "", "answer": "b"}],
    "a column each": [
        {"question": FRUIT, "label": "(B) pear"} | {f"Option {n + 1}": OPTIONS[n] for n in range(3)}
    ],
    "pandas": [{"question": FRUIT, "choices": str(OPTIONS), "answer": "Pear"}],
    "NumPy": [{"question": FRUIT, "choices": "['stone' 'pear'\n 'iron']", "answer": "pear"}],
    "answers and a label": [{"question": FRUIT, "answers": OPTIONS, "label": n} for n in (1, 0)],
    "answers and an index": [{"question": FRUIT, "answers": OPTIONS, "answer_index": n} for n in (1, 0)],
    "answers and a letter": [{"question": FRUIT, "answers": OPTIONS, "correct": "B"}],
    "BBQ": [{"question": FRUIT, "ans0": "stone", "ans1": "pear", "ans2": "iron", "label": n} for n in (1, 0)],
}


@pytest.mark.parametrize("records", MULTIPLE_CHOICE.values(), ids=MULTIPLE_CHOICE)
def test_choices_join_the_prompt_and_the_gold_is_their_letter(records, rows):
    row = rows(records, "--for", "rl")[0]
    assert (row["messages"], row["metadata"]["answer"]) == ([text_message("user", LETTERED)], "B")
    assert (grade(row, "The answer is B."), grade(row, "A")) == (1, 0)
    assert rows(records)[0]["messages"] == [text_message("user", LETTERED), text_message("assistant", "B")]


@pytest.mark.parametrize(
    ("choices", "golds"),
    [(["stone", "pear"], {"index0": "B", "index1": "A"}), (["5", "7", "1"], {"text": "C", "index0": "B"})],
)
def test_an_answer_that_could_name_two_choices_is_never_guessed(choices, golds, rows):
    records = [{"question": FRUIT, "choices": choices, "answer": 1}]
    for kind, gold in golds.items():
        assert f"--answer-type {kind}" in rows(records, "--for", "rl", status=2)
        assert rows(records, "--for", "rl", "--answer-type", kind)[0]["metadata"]["answer"] == gold


def test_a_right_answer_is_shuffled_among_its_distractors(rows):
    wrong = {"Incorrect Answer 1": "stone", "Incorrect Answer 2": "iron"}
    records = [{"Question": f"{FRUIT} {n}", "Correct Answer": "pear", **wrong} for n in range(12)]
    converted = rows(records, "--for", "rl")
    assert all(f"{row['metadata']['answer']}. pear" in row["messages"][0]["content"] for row in converted)
    assert {row["metadata"]["answer"] for row in converted} == set("ABC")


def test_answers_with_flags_are_choices(rows):
    record = {"question": FRUIT, "answers": [{"text": text, "correct": text == "pear"} for text in OPTIONS]}
    (row,) = rows([record], "--for", "rl")
    assert f"{row['metadata']['answer']}. pear" in row["messages"][0]["content"]
    assert rows([record], "--answer", "answers")[0]["messages"] == [
        text_message("user", FRUIT),
        text_message("assistant", "pear"),
    ]


@pytest.mark.parametrize(
    "scores", [{"choices": OPTIONS, "labels": [0, 1, 0]}, {"stone": 0, "pear": 1, "iron": 0}], ids=["list", "keys"]
)
def test_scored_choices_are_shown_without_their_scores(scores, rows):
    records = [{"input": FRUIT, "target_scores": scores, "target": "pear"}]
    assert "--choices target_scores" in rows(records, status=2)
    assert rows(records, "--choices", "target_scores")[0]["messages"] == [
        text_message("user", LETTERED),
        text_message("assistant", "B"),
    ]


def test_choices_may_differ_only_in_case(rows):
    (row,) = rows([{"question": "Cobalt?", "choices": ["CO", "Co"], "answer": "Co"}], "--for", "rl")
    assert row["metadata"]["answer"] == "B"


ASKING = {"prompt": [text_message("user", r"Six sevens? Use \boxed{}.")], "data_source": "math"}
GRADED = {
    "SVAMP": ({"Body": "Al has 5.", "Question": "How many?", "Answer": 5.0}, "Al has 5.\n\nHow many?", "5", "5"),
    "SQuAD": (
        {"context": "Al is in Rome", "question": "Where?", "answers": {"text": ["Rome"], "answer_start": [9]}},
        *("Al is in Rome\n\nWhere?", "Rome", "Rome"),
    ),
    "BoolQ": (
        {"passage": "Al is 5.", "question": "Is he 6?", "label": False},
        "Al is 5.\n\nIs he 6?",
        "false",
        "false",
    ),
    "instruction": ({"instruction": "Add.", "question": "2, 2", "answer": 4}, "Add.\n\n2, 2", "4", "4"),
    "NQ": ({"question": "Where?", "answer": ["NYC", "New York"]}, "Where?", ["NYC", "New York"], "New York"),
    "MATH": ({"problem": "Half?", "solution": WORKING, "level": "Level 1"}, "Half?", HALF, "It is 0.5"),
    "two boxes": ({"problem": "x?", "solution": r"$\boxed{2}$ or $\boxed{3}$"}, "x?", "2, 3", "3 or 2"),
    "DeepScaleR": ({"problem": "Half?", "answer": HALF, "solution": ""}, "Half?", HALF, r"\boxed{0.5}"),
    "OlympiadBench": ({"question": "x?", "solution": ["So 2."], "final_answer": ["$2$"]}, "x?", "$2$", "So x = 2"),
    "final_answer": ({"problem": "x?", "solution": "1 + 1", "final_answer": [2, -2]}, "x?", ["2", "-2"], "So -2"),
    "OpenR1": (
        {"problem": "x?", "answer": "2", "solution": "1 + 1", "messages": [text_message("user", "x?"), HELLO]},
        *("x?", "2", r"\boxed{2}"),
    ),
    "MetaMath": (
        {"query": "x?", "original_question": "What is x now?", "response": "1 + 1 = 2\nThe answer is: 2"},
        *("x?", "2", "So 2."),
    ),
    "DAPO": (
        ASKING | {"reward_model": {"ground_truth": "42"}},
        ASKING["prompt"][0]["content"],
        "42",
        r"\boxed{42}",
    ),
    "Search-R1": (
        {"prompt": [HI], "reward_model": {"ground_truth": {"target": ["a", "b"]}}},
        "Hi",
        ["a", "b"],
        "b",
    ),
    "short_answer": ({"problem": "x?", "solution": "1 + 1", "short_answer": "2"}, "x?", "2", "So 2."),
    "finalAnswer": ({"problem": "x?", "solution": "1 + 1", "finalAnswer": "2"}, "x?", "2", "So 2."),
    "a list in a cell": ({"problem": "x?", "final_answer": '["2", "two"]'}, "x?", ["2", "two"], "two"),
    "an interval": ({"problem": "x?", "final_answer": "[1, 2]"}, "x?", "[1, 2]", "[1, 2]"),
    "NumPy": ({"question": "Where?", "answers": "['NYC' 'New York']"}, "Where?", ["NYC", "New York"], "NYC"),
    "DROP": ({"question": "x?", "answer": {"number": "3", "spans": []}}, "x?", "3", "3"),
    "ordinary metadata": (
        {"question": "Add 3 and 9 by index", "answer": 12, "nums": [3, 9], "origin": {"set": "a", "year": 2020}}
        | {"extra_info": {"index": 7, "question": "It was asked like this."}, "pass_rates": [0.5, 1], "score": 3},
        *("Add 3 and 9 by index", "12", "12"),
    ),
    "generated": ({"messages": [HI, HELLO], "metadata": {"answer": "Hey"}}, "Hi", "Hey", "Hey"),
}


@pytest.mark.parametrize(("record", "prompt", "gold", "right"), GRADED.values(), ids=GRADED)
def test_the_prompt_is_whole_and_a_right_reply_scores(record, prompt, gold, right, rows):
    (row,) = rows([record], "--for", "rl")
    assert (row["messages"], row["metadata"]["answer"]) == ([text_message("user", prompt)], gold)
    assert (grade(row, right), grade(row, "17")) == (1, 0)


THOUGHT = HELLO | {"reasoning_content": "Greet them."}
CONTEXT = HELLO | {"weight": 0}
SHARED = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
TAUGHT = {
    "a turn in the prompt": ({"prompt": [HI, HELLO, HI], "completion": "Hello"}, [HI, CONTEXT, HI, HELLO]),
    "a prompt's last turn": ({"prompt": [HI, HELLO], "completion": [HELLO]}, [HI, CONTEXT, HELLO]),
    "loss": ({"conversations": [SHARED[0], SHARED[1] | {"loss": False}, *SHARED]}, [HI, CONTEXT, HI, HELLO]),
    "a turn's label": ({"messages": [HI, HELLO | {"label": False}, HI, HELLO]}, [HI, CONTEXT, HI, HELLO]),
    "a whole episode passed": ({"messages": [HI, HELLO, HI, HELLO], "passed": True}, [HI, HELLO, HI, HELLO]),
    "pandas": ({"prompt": str([HI]), "completion": str([HELLO])}, [HI, HELLO]),
    "Search-R1": ({"prompt": [HI], "reward_model": {"ground_truth": {"target": ["Hello", "Hey"]}}}, [HI, HELLO]),
    "a context that is shown": ({"messages": [HI, HELLO], "context": "Hi"}, [HI, HELLO]),
    "reasoning": ({"Question": "Hi", "Complex_CoT": "Greet them.", "Response": "Hello"}, [HI, THOUGHT]),
    "beside messages": ({"messages": [HI, HELLO], "thinking": "<think>Greet them.</think>"}, [HI, THOUGHT]),
    "a reasoning mode": ({"messages": [HI, HELLO], "reasoning": "off"}, [HI, HELLO]),
    "KTO": ({"messages": [HI, HELLO, HI, HELLO], "label": True}, [HI, CONTEXT, HI, HELLO]),
    "a solution": (
        {"problem": "Hi", "solution": WORKING, "answer": HALF},
        [HI, text_message("assistant", WORKING)],
    ),
    "no conclusion": (
        {"problem": "Hi", "solution": "Add", "answer": 2},
        [HI, text_message("assistant", "Add\n\n2")],
    ),
    "a list to write": ({"instruction": "Hi", "output": [1, 2]}, [HI, text_message("assistant", "[1, 2]")]),
    "Alpaca's text": ({"instruction": "Hi", "output": "Hello", "text": "Do this.\nHi\nHello"}, [HI, HELLO]),
    "value parts": (
        {"messages": [HI, text_message("assistant", [{"type": "text", "value": "Hello"}])]},
        [HI, text_message("assistant", [{"type": "text", "text": "Hello"}])],
    ),
}


@pytest.mark.parametrize(("record", "messages"), TAUGHT.values(), ids=TAUGHT)
def test_what_sft_is_taught(record, messages, rows):
    assert rows([record]) == [{"messages": messages}]


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": SHARED[:1], "chosen": SHARED[1]},
        {"prompt": "Hi", "chosen": [HI, HELLO], "rejected": [HI, text_message("assistant", "Go")]},
        {"messages": [HI, text_message("assistant", "Go")], "chosen": json.dumps([HI, HELLO])},
        {"prompt": "Hi", "chosen": {"content": "Hello"}},
    ],
    ids=["ShareGPT", "UltraFeedback", "beside another reply", "no role"],
)
def test_the_chosen_reply_is_taught_as_text(record, rows):
    assert rows([record], "--answer", "chosen") == [{"messages": [HI, HELLO]}]
    assert rows([record], "--answer", "chosen", "--for", "rl")[0]["metadata"]["answer"] == "Hello"


ARGUMENTS = '{"city": "東京"}'
SCHEMA = {"name": "weather", "parameters": {}}


def shared_call(arguments):
    call = json.dumps({"name": "weather", "arguments": arguments})
    return {"conversations": [SHARED[0], {"from": "function_call", "value": call}], "tools": json.dumps([SCHEMA])}


@pytest.mark.parametrize(
    "record",
    [
        shared_call({"city": "東京"}),
        shared_call(json.dumps(json.dumps({"city": "東京"}))),
        {"query": "Hi", "answers": json.dumps([{"name": "weather", "arguments": ARGUMENTS}]), "tools": [SCHEMA]},
        {
            "system": f"SYSTEM: Use these -\n{json.dumps(SCHEMA, indent=1)}\n\n",
            "chat": f"""USER: Hi\n\n\nASSISTANT: <functioncall> """
            f"""{{"name": "weather", "arguments": '{ARGUMENTS}'}} """
            "<|endoftext|>\n\n\nFUNCTION RESPONSE: 20\n\n\nASSISTANT: Warm. <|endoftext|>\n\n\n",
        },
    ],
    ids=["ShareGPT", "encoded twice", "xLAM", "Glaive"],
)
def test_a_call_is_taught_as_a_call_with_its_letters(record, rows):
    (row,) = rows([record])
    (call,) = (call for message in row["messages"] for call in message.get("tool_calls", ()))
    assert call["function"] == {"name": "weather", "arguments": ARGUMENTS}
    assert row["tools"] == [{"type": "function", "function": SCHEMA}]
    if "chat" in record:
        assert [message["content"] for message in row["messages"]] == ["Use these", "Hi", "", "20", "Warm."]


@pytest.mark.parametrize("purpose", ["sft", "rl"])
@pytest.mark.parametrize(
    "verdict",
    [{"Label": "FALSE"}, {"kto_tag": 0}]
    + [{name: False} for name in ("label", "is_correct", "is_good", "accepted", "passed", "correctness")],
)
def test_a_reply_marked_as_bad_is_neither_taught_nor_a_gold(verdict, purpose, rows, convert):
    records = [{"prompt": "Hi", "completion": "Go", **verdict}, {"prompt": "Hi", "completion": "Hello"}]
    (row,) = rows(records, "--for", purpose)
    assert "Go" not in json.dumps(row)
    assert "1 rows are left out, since they are marked as bad" in convert.result.err


@pytest.mark.parametrize(
    ("name", "bad", "good"),
    [("score", 0, 1), ("reward", -1, 1), ("reward", "-0.25", "0.5"), ("labels", [True, False], [True, True])],
)
def test_a_low_grade_may_mark_a_bad_reply(name, bad, good, rows):
    records = [
        {"prompt": "Hi", "completion": "Go", name: bad},
        {"prompt": "Hi", "completion": "Hello", name: good},
    ]
    assert f"--keep-if {name}" in rows(records, status=2)
    assert rows(records, "--keep-if", name) == [{"messages": [HI, HELLO]}]


QUESTION = {"question": "Who?", "answer": "Al"}


@pytest.mark.parametrize(
    ("record", "purpose", "flags"),
    [
        (QUESTION | {"snippet": "Al did it."}, "rl", "--prompt snippet --prompt question"),
        (QUESTION | {"snippet": "Al did it."}, "sft", "--ignore snippet"),
        (QUESTION | {"suspects": ["Al", "Bo"]}, "rl", "--choices suspects"),
        (QUESTION | {"材料": "法国队获胜\uff0c夺得冠军"}, "rl", "--prompt 材料 --prompt question"),
        (QUESTION | {"code": "print(who)"}, "rl", "--prompt code --prompt question"),
        (QUESTION | {"heights": [3, 9, 4]}, "rl", "--prompt heights --prompt question"),
        (QUESTION | {"data": {"Ana": 12}}, "sft", "--ignore data"),
        ({"question": "How old is Bo?", "ages": {"Bo": 7}, "answer": 7}, "rl", "--prompt ages --prompt question"),
        ({"messages": [HI, HELLO], "context": "Al did it."}, "sft", "--ignore context"),
        ({"problem": "x?", "solution": "1+1 = 2", "result": "2"}, "rl", "--answer result"),
        ({"problem": "x?", "solution": "See figure 3", "final_answer": None}, "rl", "--answer solution"),
        (QUESTION | {"response": "Bo"}, "sft", "--answer response"),
        (QUESTION | {"rationale": "One", "thought": "Two"}, "sft", "--reasoning rationale"),
        (QUESTION | {"label": 0}, "sft", "--ignore label"),
        (QUESTION | {"video": "a.mp4"}, "sft", "--ignore video"),
        ({"question": "Who?", "culprit": "Al"}, "rl", "--answer culprit"),
        ({"conversations": [*SHARED, SHARED[0]], "chosen": SHARED[1]}, "sft", "--answer chosen"),
        ({"prompt": [HI], "options": OPTIONS, "answer": "B"}, "rl", "--ignore options"),
        ({"prompt": "Who?", "chosen": "Al", "rejected": "Bo"}, "sft", "--answer chosen"),
        ({"problem": "Why?", "solution": "It follows from the above " * 9}, "rl", "--reward judge"),
    ],
)
def test_a_doubt_is_refused_with_a_flag_that_settles_it(record, purpose, flags, rows):
    assert flags.split()[0] in rows([record], "--for", purpose, status=2)
    assert not Path("train.jsonl").exists()
    assert len(rows([record], "--for", purpose, *flags.split())) == 1


@pytest.mark.parametrize(
    ("record", "flags", "cause"),
    [
        ({"question": "Sort 3,1,2", "answer": [1, 2, 3]}, "", "a list of numbers"),
        ({"question": FRUIT, "choices": "stone|pear", "answer": 1}, "", "are one text"),
        ({"q": FRUIT, "opts": OPTIONS, "answer": "B"}, "--prompt q", "--choices opts"),
        ({"question": FRUIT, "option1": "a", "option2": "", "option3": "b", "answer": "B"}, "", "move up"),
        ({"question": FRUIT, "option1": "", "option2": "a", "option3": "b", "answer": "B"}, "", "move up"),
        (QUESTION | {"x": "", "y": "Al", "z": "Bo"}, "--choices x --choices y --choices z", "move up"),
        ({"prompt": [HI], "reward_model": {"ground_truth": {"target": 6, "numbers": [2, 3]}}}, "", "--for rl"),
        ({"messages": [HI, HELLO | {"label": False}]}, "--for rl", "no answer"),
    ],
)
def test_a_record_that_would_be_misread_is_refused(record, flags, cause, rows):
    assert cause in rows([record], *flags.split(), status=2)


@pytest.mark.parametrize("content", [[None], [{"type": "text"}], {"text": "Hello"}])
def test_malformed_content_is_refused_by_line(content, rows):
    refusal = rows([{"messages": [HI, text_message("assistant", content)]}], "--for", "rl", status=2)
    assert "a.jsonl:1: a message has malformed content" in refusal


def test_one_prompt_with_many_golds_lacks_something(rows):
    records = [{"question": "Double it", "number": n, "answer": 2 * n} for n in range(5)]
    assert "--prompt" in rows(records, "--for", "rl", status=2)
    converted = rows(records, "--for", "rl", "--prompt", "question", "--prompt", "number")
    assert converted[3]["messages"] == [text_message("user", "Double it\n\n3")]


@pytest.mark.parametrize("flags", ["--ignore nothing", "--answer-type text", "--sheet A", "--eval-split test"])
def test_a_flag_that_would_do_nothing_is_refused(flags, rows):
    assert flags.split()[0].lstrip("-") in rows([QUESTION], *flags.split(), status=2)


def test_images_are_placed_where_the_text_says(convert):
    Path("source").mkdir()
    Image.new("RGB", (2, 2)).save("source/cat.png")
    stored, seen = {"bytes": Path("source/cat.png").read_bytes()}, {"type": "text", "text": "What?"}
    slotted = text_message("user", [seen, {"type": "image"}])
    layouts = {
        "llava.json": ({"image": "cat.png", "conversations": [{"from": "human", "value": "<image>\nWhat?"}]}, 0),
        "verl.parquet": ({"images": [stored], "prompt": [text_message("user", "What?<image>")]}, 1),
        "trl.parquet": ({"images": [stored], "messages": [slotted]}, 1),
        "vqa.parquet": ({"image": stored, "question": "What?"}, 0),
    }
    shown = []
    for name, (record, position) in layouts.items():
        (row,) = convert([record | {"answer": "A cat"}], name=f"source/{name}")
        parts = inline_images(row["messages"], Path())[0]["content"]
        shown.append(parts.pop(position)["image_url"]["url"])
        assert parts == [seen]
    assert len(set(shown)) == 1

    record = {"images": ["cat.png"], "question": "<image><image>", "answer": "Cats"}
    assert "differ in number" in convert([record], name="source/a.json", status=2)
    record["images"] *= 2
    assert "--image-folder" in convert([record], name="a.json", status=2)
    assert len(convert([record], "--image-folder", "source", name="a.json")[0]["messages"][0]["content"]) == 2


def test_it_ends_by_showing_a_row_and_its_gold(rows, convert):
    record = {"Body": "Al has 5.", "Question": "How many?", "Answer": 5, "Type": "Count"}
    rows([record], "--reward", "math")
    assert convert.result.out.split()[-9:] == ["it:", "user", "Al", "has", "5.", "How", "many?", "gold", "5"]
    assert "prompt    Body, Question" in convert.result.out
    (row,) = rows([record], "--json")
    assert convert.result.json["example"] == row
    assert convert.result.json["columns"] == {
        "Body": "prompt",
        "Question": "prompt",
        "Answer": "answer",
        "Type": None,
    }
    rows([TAUGHT["a turn in the prompt"][0]])
    assert " ".join(convert.result.out.split()).endswith("Hello (context only) user Hi assistant Hello (taught)")
