"""Runs `data convert` on a file made from text, bytes or records."""

import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.projects import jsonl


def text_message(role, content):
    return {"role": role, "content": content}


def read(name="train.jsonl"):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


@pytest.fixture
def convert(rnowflow):
    def run(content, *arguments, name="data.csv", status=0):
        if isinstance(content, list) and name.endswith(".parquet"):
            pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(content)), name)
        else:
            content = jsonl(content) if isinstance(content, list) else content
            Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        run.result = rnowflow("data", "convert", name, "--force", "--held-out", 0, *arguments, status=status)
        return run.result.err if status else read()

    return run
