"""`data show`."""

import pytest

from tests.support.projects import CONFIG, jsonl, row, write_project

SFT = CONFIG.replace(": rl", ": sft")


def sft_row(question, answer="a", **fields):
    return {
        "messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer, **fields}]
    }


def texts(shown, *, taught):
    return [
        "".join(token["text"] for token in tokens if token["taught"] == taught) for tokens in shown["segments"]
    ]


def test_taught_tokens_are_marked_in_plain_text(rnowflow, tmp_path, tiny_model):
    write_project(tmp_path, tiny_model, rows=[sft_row("q", "ab é\x1b")], config=SFT)
    lines = rnowflow("data", "show").out.splitlines()
    assert lines[:3] == ["train.jsonl:1, entry 0", "", "Sequence 1 of 1: 26 tokens, 6 taught"]
    assert lines[3] == '  context  "<|start|>" "u" "s" "e" "r" "\\n"'
    assert lines[-1] == '  TAUGHT   "ab" " " "" "é" "\\u001b" "<|end|>"'


def test_any_row_can_be_chosen(rnowflow, tmp_path, tiny_model):
    rows = [sft_row("first"), sft_row("second", "b", reasoning="Hm.")]
    write_project(tmp_path, tiny_model, rows=rows, config=SFT, files={"eval.jsonl": jsonl([sft_row("held", "c")])})
    second = rnowflow("data", "show", "-e", 1, "--json").json
    assert second == rnowflow("data", "show", "--line", 2, "--json").json
    assert texts(second, taught=True) == ["<think>\nHm.\n</think>\n\nb<|end|>"]
    assert texts(second, taught=False) == ["<|start|>user\nsecond<|end|>\n<|start|>assistant\n"]
    held = rnowflow("data", "show", "--held-out", "--json").json
    assert (held["file"], held["held_out"], texts(held, taught=True)) == ("eval.jsonl", True, ["c<|end|>"])


def test_a_row_that_a_split_holds_out_says_so(rnowflow, tmp_path, tiny_model):
    write_project(tmp_path, tiny_model, rows=[sft_row("first"), sft_row("second")], config=SFT)
    shown = [rnowflow("data", "show", "-e", index, "data.val_split=0.5", "--json").json for index in (0, 1)]
    assert sorted(entry["held_out"] for entry in shown) == [False, True]


def test_a_document_is_shown_in_its_chunks(rnowflow, tmp_path, tiny_model):
    write_project(tmp_path, tiny_model, rows=[{"text": "0123456"}])
    shown = rnowflow("data", "show", "algo=midtrain", "rollout.max_context_window=5", "--json").json
    assert texts(shown, taught=True) == ["1234", "56<|eos|>"]


def test_an_rl_row_is_its_prompt_and_shows_no_secret(rnowflow, tmp_path, tiny_model):
    secret = "sk-" + "a1B2" * 10
    prefilled = row() | sft_row(f"Use {secret}", "It is")
    write_project(tmp_path, tiny_model, rows=[prefilled], files={".env": f"MY_API_KEY={secret}\n"})
    shown = rnowflow("data", "show", "--json").json
    assert texts(shown, taught=False) == [
        "<|start|>user\nUse <secret:MY_API_KEY><|end|>\n<|start|>assistant\nIt is"
    ]
    assert texts(shown, taught=True) == [""]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-e", 1], "numbered from 0 to 0"),
        (["--line", 7], "no row starts on line 7"),
        (["--line", 1, "-e", 0], "both choose a row"),
        (["--held-out"], "no held-out rows"),
        ([], "train.jsonl:1: this row can't be used: an assistant's turn opens <think>"),
    ],
)
def test_a_row_that_cannot_be_shown_is_refused(arguments, message, rnowflow, tmp_path, tiny_model):
    write_project(tmp_path, tiny_model, rows=[sft_row("q", "<think>cut")], config=SFT)
    assert message in rnowflow("data", "show", *arguments, status=2).err
