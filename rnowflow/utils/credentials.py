"""Tells the secrets among environment variables from ordinary settings, such as `APP_ENV=production`.

Both mistakes do harm. A secret that is missed leaks, and a setting that is taken for one is cut out of generated
rows, run ids and paths. So a variable is judged by its name and by its value, and either can make it a secret.
"""

import os
import re

_CREDENTIAL = (
    r"PASSWORD|PASSWD|PASSPHRASE|(?:API|ACCESS|AUTH|PRIVATE|SECRET)_?(?:KEY|TOKEN)|CLIENT_SECRET|ACCESS_CODE"
    r"|(?:AI|APP|LICEN[CS]E|MASTER|SSH)KEY|(?:ADMIN|DB|MAIL|PG|ROOT|SMTP|SQL|SSH|USER)PASS"
)
_SECRET_WORD = re.compile(
    rf"(?:{_CREDENTIAL}|SECRETS?|TOKEN|(?:^|_)(?:KEYS?|CREDENTIALS?|CREDS))\d*(?:_|$)"
    r"|(?:^|_)(?:AUTH|AUTHORIZATION|BEARER|COOKIE|PASS|PAT|PIN|PW|(?<=_)PWD|SALT)$"
)
# After a credential these words say whose it is, as in PASSWORD_USER. Elsewhere they name a setting.
_OWNER = (
    r"BACKEND|BENCHMARK|BRANCH|BUCKET|DATASET|DOMAIN|ENTITY|ENVIRONMENT|EXPERIMENT|GROUP|HOST|IMAGE|MODEL"
    r"|PROJECT|PROVIDER|REGION|REPO|SERVER|TASK|USER"
)
_OWNED_CREDENTIAL = re.compile(rf"(?:{_CREDENTIAL})\d*_(?:\w+_)?(?:{_OWNER})$")
# The last word says what a variable holds: KEY_FILE is a file, and TOKEN_LIMIT a limit.
_SETTING_NAME = re.compile(
    rf"(?:^|_)(?:{_OWNER}|ALGORITHM|BUDGET|COLUMN|COST|COUNT|DIR|ENABLED|ENDPOINT|ENV|FIELD|FILE|FOLDER|FORMAT"
    r"|GLOB|LENGTH|LEVEL|LIMIT|MAX|MINUTES|MODE|MODULE|NAME|PATH|PATTERN|PORT|PREFIX|RATE|SECONDS|SET|SIZE|SOCK"
    r"|SPLIT|STRATEGY|STYLE|SUBSET|SUITE|TAG|THRESHOLD|TIMEOUT|TTL|TYPE|URI|URL|USERNAME|VERSION)$"
    r"|(?:^|_)(?:ANSWER|CACHE|CHOSEN|COLUMN|COMPLETION|CONTENT|CONTEXT|FIELD|FOREIGN|GOLD|GROUP|ID|INDEX|INPUT"
    r"|JOIN|JSON|LABEL|MESSAGES|METADATA|METRIC|NAME|OUTPUT|PARTITION|PRIMARY|PROBLEM|PROMPT|QUESTION|REJECTED"
    r"|RESPONSE|RESULT|REWARD|ROW|SCORE|SOLUTION|SORT|SPLIT|TEXT|TRUTH|UNIQUE)_KEYS?$"
    r"|(?:^|_)(?:BOS|CLS|END|EOS|EOT|MASK|MAX|MAX_[A-Z]+|PAD|PER|SEP|START|STOP|THINK|UNK)_TOKEN$"
    r"|^(?:FIRST|SECOND)_PASS$"
)
_DUMMY_VALUE = re.compile(
    r"true|false|none|null|empty|dummy|test|unused|local|ollama|always|never|auto|basic|bearer"
    r"|</?\|?[a-z_]+\|?>|\[[a-z]+\]|0\.\d+",  # a special token, or a price
    re.IGNORECASE,
)

_KNOWN_KEY_FORMAT = re.compile(
    r"\b(?:(?:[spr]k[-_]|glpat-|xox[a-z]-|tvly-)[\w-]{8}|(?:hf|gh[opsu]|gsk)_[A-Za-z\d]{12}|A[KS]IA[A-Z\d]{16})"
    r"|\beyJ[\w-]+\.eyJ|PRIVATE KEY-----|\bBearer \S{8}|://[^\s/:@]*:[^\s/]+@"
)
_PASSWORD_LIKE = re.compile(
    r"\S*(?<![a-z])(?:secret|passw(?:or)?d|token|key)(?![a-z])\S*"  # it contains a word such as `secret`
    r"|[a-z]+(?:[-_.][a-z]+){3,}"  # a passphrase
    r"|(?:[a-z]{4} ){3}[a-z]{4}"  # an app password
    r"|[a-z]+(?:[-_]?\d{3,}|\d[a-z]{3,})"  # Summer2024, open4business
    r"|(?=\w)[^\s/]*[!#$%&*?^][^\s/]*"  # one word with a symbol in it
    r"|.*[?&;][\w-]*(?:key|token|secret|password|pwd|sig)=.*",
    re.IGNORECASE,
)
_HOST = re.compile(r"\b[a-z][a-z\d+]*://[\w.:\[\]-]+(?=[/?]|$)")
_NAME = re.compile(r"[A-Za-z]+(?:\d{0,4}|\d{1,3}[A-Za-z])|[A-Za-z]{3,8}\d[a-z]{3,8}")  # Qwen3, gsm8k, text2sql
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_UNPRONOUNCEABLE = re.compile(r"[^aeiouy]{6}|q[^uwl][a-z]{3}|[a-z]{21}", re.IGNORECASE)


def is_secret(name: str, value: str) -> bool:
    """Tell whether a variable that the user gave the project is a secret.

    A short value is a secret only under a secret's name, since hiding it garbles other text.
    """
    if _is_path(value) or _DUMMY_VALUE.fullmatch(value):
        return False
    if _is_secret_name(name):
        return len(value) >= 4
    if len(value) < 8:
        return False
    if _KNOWN_KEY_FORMAT.search(value) or looks_random(_HOST.sub("", value)):
        return True
    is_setting = _SETTING_NAME.search(_upper_snake_case(name)) and "=" not in value
    return not is_setting and _PASSWORD_LIKE.fullmatch(value[:1000]) is not None


def is_shell_secret(name: str, value: str) -> bool:
    """Tell whether a shell variable is a secret. Looking random isn't enough, since many hold hashes or ids."""
    return (
        len(value) >= 8
        and bool(_is_secret_name(name) or _KNOWN_KEY_FORMAT.search(value))
        and is_secret(name, value)
    )


def is_issued_key(text: str) -> bool:
    """Tell whether a whole string has the form of a key that a known service issues, such as `sk-...`."""
    return bool(_KNOWN_KEY_FORMAT.match(text)) and len(text.split()) == 1 and looks_random(text)


def looks_random(text: str) -> bool:
    """Tell whether `text` holds more than words, numbers and the short codes in names like `Qwen3-30B-A3B`."""
    pieces = re.findall(r"[A-Za-z\d]+", text)
    codes = [piece for piece in pieces if not _is_word_or_number(piece)]
    return any(len(code) > 6 for code in codes) or sum(map(len, codes)) > 12


def _is_word_or_number(piece: str) -> bool:
    if piece.isdigit():
        return len(piece) <= 10
    if not _NAME.fullmatch(piece):
        return False
    words = _WORD.findall(re.sub(r"\d+[A-Za-z]?$", "", piece))
    fragments = [word for word in words if len(word) < 3 or not re.search("[aeiouy]", word, re.IGNORECASE)]
    return len(fragments) <= 1 and not any(map(_UNPRONOUNCEABLE.search, words))


def _is_secret_name(name: str) -> bool:
    name = _upper_snake_case(name)
    return bool(_OWNED_CREDENTIAL.search(name) or (_SECRET_WORD.search(name) and not _SETTING_NAME.search(name)))


def _upper_snake_case(name: str) -> str:
    """Convert `tavilyApiKey` to `TAVILY_API_KEY`, and `x-api-key` to `X_API_KEY`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name).upper()


def _is_path(value: str) -> bool:
    """Tell whether `value` is a path in a folder that exists. pathlib would raise for a long value."""
    folder = os.path.dirname(value)  # noqa: PTH120
    return "/" in value and os.path.exists(folder if folder.strip("/") else value)  # noqa: PTH110
