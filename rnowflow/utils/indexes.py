"""Passes pip's index settings to uv, which would otherwise use the public index where the user named another."""

import os
import re
import subprocess
import sys

_VARIABLES = {"index-url": "UV_INDEX_URL", "extra-index-url": "UV_EXTRA_INDEX_URL", "cert": "SSL_CERT_FILE"}


def uv_environment() -> dict[str, str]:
    """Return this process's environment, with the variables that make uv use the indexes that pip would."""
    if "UV_DEFAULT_INDEX" in os.environ:
        return dict(os.environ)
    listing = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True)
    found = sorted(re.findall(r"^(global|install)\.(\S+?)='(.*)'$", listing.stdout, re.MULTILINE))
    settings = {name: value.replace("\\n", " ").strip() for _, name, value in found}
    variables = {
        variable: value
        for name, variable in _VARIABLES.items()
        if (value := os.environ.get(f"PIP_{name.upper().replace('-', '_')}") or settings.get(name))
    }
    if "UV_EXTRA_INDEX_URL" in variables:  # pip looks in all of them, and uv in the first that knows a package
        variables["UV_INDEX_STRATEGY"] = "unsafe-best-match"
    return variables | dict(os.environ)
