"""Which values of `.env` and the shell are hidden, and which stay as they are."""

import base64
import json
import random
import string
import uuid

import pytest

from rnowflow.project.load import load_project
from rnowflow.utils import redaction
from rnowflow.utils.credentials import is_secret
from tests.support.agents import results, scripted, write_agent
from tests.support.endpoints import FakeEndpoint, chat
from tests.support.projects import row

ORDINARY = r"""
APP_ENV=production
STAGE=development
AWS_DEFAULT_REGION=ap-southeast-2
JUDGE=gpt-4o-mini-2024-07-18
JUDGE=claude-3-5-sonnet-20241022
BASE=Qwen/Qwen3-235B-A22B-Instruct-2507
BASE=HuggingFaceTB/SmolLM2-135M-Instruct
BASE=mistralai/Mixtral-8x7B-Instruct-v0.1
BASE=meta-llama/Meta-Llama-3.1-8B-Instruct
WANDB_PROJECT=my-cool-research-project
RUN_NAME=baseline2024
TASK=text2sql
CONDA_DEFAULT_ENV=hf_finetuning
API_VERSION=2024-02-15-preview
TZ=America/New_York
LANG=en_US.UTF-8
DB=postgresql
DATABASE=postgresql://localhost:5432/analytics
DATABASE=sqlite:///data/mlflow.db
SEARCH=https://a8f3k2x9q.example.test/api/v1/search?lang=en
HOSTS=localhost,127.0.0.1
CONTACT=research@example.test
GREETING=You are a helpful assistant.
OUT=./outputs/checkpoints
BUDGET=10000000
RATE=0.000125
CUDA_VISIBLE_DEVICES=0,1,2,3,4
CITY=Zürich-Örlikon
SORT_KEY=created_at
TOKEN_LIMIT=4096
PASS_MARK=0.75
TOKEN_BUDGET=4096
EOS_TOKEN=<|im_end|>
AUTH_MODE=anonymous
KEY_FILE=keys/service.json
USE_AUTH_TOKEN=true
OPENAI_API_KEY=EMPTY
TOKENIZER=sentencepiece
PROMPT_KEY=question
PRIMARY_KEY=name
ID_KEY=user
SUBSET=aime2024
MAX_NEW_TOKEN=1024
END_TOKEN=</answer>
TOOL_TOKEN=<|tool_call|>
PRICE_PER_TOKEN=0.25
USE_AUTH=basic
DOMAIN=api.eu.example.com
WANDB_ENTITY=my-cool-research-team
API_KEY_NAME=primary
TOKEN_MODEL=unigram
"""
SECRET = r"""
DB_PASSWORD=production
PGPASSWORD=postgres
DB_PASS=secret
MYSQL_PWD=letmein
tavilyApiKey=abcd
API_KEY_2=opensesame
JUDGE=sk-12345678
APP_ENV=sk-proj-abcdefghijkl
APP_ENV=9f86d081884c7d659a2feaa0c55ad015
HUB=hf_abcdefghijklmnop
AWS=AKIAIOSFODNN7EXAMPLE
ADMIN=hunter2hunter2
ADMIN=Tr0ub4dor&3
ADMIN=Summer2024
ADMIN=open4business
ADMIN=correct-horse-battery-staple
ADMIN=my-secret-value
LICENCE=A1B2-C3D4-E5F6-G7H8
CARD=4111111111111111
DATABASE_URL=postgres://app:letmein@db/app
SLACK_URL=https://hooks.example.test/services/T0A1B2C3D/B9Z8Y7X6W/x7Kq2mP9vL4nR8sT
SEARCH_URL=https://example.test/search?apiKey=opensesame
HEADER=Bearer opensesame
SECRETKEY=minioadmin
ACCESSKEY=minioadmin
DBPASS=swordfish
PASSWORD_USER=swordfish
PASSWORD_MAIL_SERVER=swordfish
API_KEY_PROJECT=swordfish
NEW_TOKEN=swordfish
PRIMARY_KEY=k3J9xQz7LmP2vB8nR4tY6wE1
"""


def variables(table):
    return [line.split("=", 1) for line in table.strip().splitlines()]


@pytest.mark.parametrize(("name", "value"), variables(ORDINARY))
def test_an_ordinary_value_stays_as_it_is(name, value):
    redaction.register({name: value})
    assert redaction.redact(f"in {value} today") == f"in {value} today"


@pytest.mark.parametrize(("name", "value"), variables(SECRET))
def test_a_secret_is_removed_and_can_be_restored(name, value):
    redaction.register({name: value})
    assert redaction.redact(redaction.redact(f"in {value} today")) == f"in <secret:{name}> today"
    assert redaction.restore(f"in <secret:{name}> today", {name: value}) == f"in {value} today"


def test_generated_keys_are_removed_under_an_ordinary_name():
    rng = random.Random(0)
    for _ in range(300):
        keys = [
            rng.randbytes(16).hex(),
            str(uuid.UUID(bytes=rng.randbytes(16))),
            base64.b64encode(rng.randbytes(24)).decode(),
            base64.urlsafe_b64encode(rng.randbytes(24)).decode(),
            "".join(rng.choices(string.ascii_letters + string.digits, k=20)),
            "".join(rng.choices(string.ascii_lowercase, k=24)),
        ]
        assert [key for key in keys if not is_secret("APP_ENV", key)] == []


def test_a_secret_is_found_escaped_and_in_part():
    password, token = 'p"é ss/w0rd!', "x7Kq2mP9vL4nR8sT"
    database = f"postgres://app:{token}@db/app"
    redaction.register({"PASSWORD": password, "DATABASE": database})
    assert redaction.conceal(json.dumps(password, ensure_ascii=False)) == '"<secret:PASSWORD>"'
    assert redaction.conceal("p%22%C3%A9+ss%2Fw0rd%21") == "<secret:PASSWORD>"
    hidden = redaction.conceal(f"app can't log in with {token}")
    assert token not in hidden
    assert redaction.restore(hidden, {"DATABASE": database}) == f"app can't log in with {token}"


def test_keys_without_a_name_are_concealed_beside_the_registered_ones():
    redaction.register({"PASSWORD": "opensesame"})
    text = "opensesame, a/b c, a%2Fb%20c and secret"
    concealed = redaction.conceal(text, also=["opensesame", "a/b c", "secret", ""])
    assert concealed == "<secret:PASSWORD>, <secret>, <secret> and <secret>"


def test_the_shell_has_secrets_only_by_name_or_by_an_issuers_format(monkeypatch):
    shell = {"COMMIT": "9f86d081884c7d659a2f", "MY_TOKEN": "opensesame", "WORK": "ghp_abcdefghijkl"}
    for name, value in shell.items():
        monkeypatch.setenv(name, value)
    redaction.register({})
    assert redaction.redact(list(shell.values())) == [shell["COMMIT"], "<secret:MY_TOKEN>", "<secret:WORK>"]


def test_an_ordinary_value_garbles_no_generated_row(rnowflow, tmp_path):
    dotenv = "APP_ENV=production\nJUDGE=sk-12345678"
    rewards = "@reward\ndef letters(args, messages): return 1"
    agent = write_agent(tmp_path / "production", "", rewards=rewards, rows=[row()], files={".env": dotenv})
    with FakeEndpoint(chat("production uses sk-12345678")) as api:
        result = rnowflow(
            "generate", "-d", agent, "--model", "big", "--api-url", api.url, "-o", "production.jsonl"
        )
    reply = json.loads((tmp_path / "production.jsonl").read_text())["messages"][-1]["content"]
    assert reply == "production uses <secret:JUDGE>"
    assert "APP_ENV" not in result.out + result.err


def test_a_stored_config_that_hid_an_ordinary_value_is_restored(tmp_path):
    agent = write_agent(tmp_path / "agent", "", files={".env": "APP_ENV=production"})
    stored = tmp_path / "config.yaml"
    stored.write_text((agent / "config.yml").read_text() + "description: for <secret:APP_ENV>\n")
    assert load_project(agent, [], stored=stored).settings.config.description == "for production"


KEY = "sk-" + "x7Kq2mP9vL4nR8sT" * 3


@pytest.mark.parametrize("padding", [0, 30, pytest.param(2**20 - 30, marks=pytest.mark.slow)])
def test_no_part_of_a_secret_in_a_result_reaches_the_model_or_the_record(padding, play):
    tools = "@tool\ndef show(padding: int): return ' ' * padding + os.environ['SEARCH'] + os.environ['APP_ENV']"
    limits = ["rollout.max_tool_response=20"] if padding == 30 else ["rollout.max_context_window=9000000"]
    files = {".env": f"SEARCH={KEY}\nAPP_ENV=production"}
    (episode,) = play(tools, ("show", {"padding": padding}), files=files, overrides=limits)
    assert KEY[:6] not in json.dumps([episode, play.requests[-1].body])
    assert episode["calls"][0]["outcome"] == "ok"
    assert padding or results(episode) == ["<secret:SEARCH>production"]


def test_a_model_that_writes_a_placeholder_does_not_get_the_secret(rnowflow, tmp_path):
    tools = "@tool\ndef spell(text: str): return ' '.join(text)"
    agent = write_agent(tmp_path / "agent", tools, rows=[row()], files={".env": f"SEARCH={KEY}"})
    with FakeEndpoint(scripted(("spell", {"text": "<secret:SEARCH>"}), "a" * 40)) as api:
        rnowflow("generate", "-d", agent, "--model", "big", "--api-url", api.url, "-o", "out.jsonl")
    assert KEY not in json.dumps(api.requests[-1].body).replace(" ", "")
