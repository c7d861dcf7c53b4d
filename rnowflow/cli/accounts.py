"""`login`, `logout` and `orgs`."""

import getpass
import logging
import os
import sys
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import urlopen

from rnowflow import __version__
from rnowflow.cli import terminal
from rnowflow.errors import Refused
from rnowflow.remote.accounts import Account, Accounts
from rnowflow.remote.jobs import Jobs, Unreachable
from rnowflow.utils.machine import is_loopback

log = logging.getLogger(__name__)

_EXAMPLE = "http://HOST:8265"


def login(address: str | None, token: str | None, mlflow_uri: str | None, name: str | None, python: str) -> int:
    """Nothing is stored unless all of it works."""
    address = (address or terminal.ask(f"The cluster's Ray Jobs address, such as {_EXAMPLE}: ")).rstrip("/")
    host = _host_of(address, "the Ray Jobs address")
    token = (
        token or os.environ.get("RAY_AUTH_TOKEN") or (getpass.getpass("Its token: ") if sys.stdin.isatty() else "")
    )
    if not (token.isascii() and token.strip().isprintable()):
        raise Refused("the token holds characters that no token has", "copy it again")
    account = Account(name or urlsplit(address).netloc, address, token.strip() or None, mlflow_uri, python)
    accounts = Accounts.load()
    if token and address.startswith("http:") and not is_loopback(host):
        log.warning("The token travels unencrypted. Outside a private network, use https or an SSH tunnel.")
    try:
        ray_version = (jobs := Jobs(account)).version()
        theirs = jobs.ask("ask", "--version")["out"].split()[-1]
    except (Unreachable, KeyError, TypeError) as error:
        raise Refused(str(error), f"give the address of Ray's dashboard, such as {_EXAMPLE}") from error
    if mlflow_uri:
        _check_mlflow(mlflow_uri)
    if theirs != __version__:
        log.warning(
            "The cluster has rnowflow %s, and this machine %s. Runs there follow its version.", theirs, __version__
        )
    accounts.saved[account.name], accounts.selected = account, account.name
    accounts.save()
    terminal.say(f"Logged in to {account.name} (Ray {ray_version}). Runs now go there, unless you add --local.")
    return 0


def logout(name: str | None, *, everywhere: bool) -> int:
    accounts = Accounts.load()
    if name and everywhere:
        raise Refused("--all and a name both choose the clusters", "keep one of them")
    chosen = name or accounts.selected
    names = list(accounts.saved) if everywhere else [accounts.named(chosen).name] if chosen else []
    for one in names:
        del accounts.saved[one]
    if accounts.selected not in accounts.saved:
        accounts.selected = None
    accounts.save()
    terminal.say(
        f"Logged out of {', '.join(names)}. Runs there go on." if names else "You are not logged in to a cluster."
    )
    return 0


def orgs(name: str | None, as_json: bool) -> int:
    accounts = Accounts.load()
    if name:
        accounts.selected = accounts.named(name).name
        accounts.save()
    rows = [
        {
            "name": one.name,
            "address": one.address,
            "mlflow": one.mlflow_uri,
            "selected": one.name == accounts.selected,
        }
        for one in accounts.saved.values()
    ]
    shown = rows if as_json else [row | {"selected": "*" if row["selected"] else ""} for row in rows]
    return terminal.say_rows(shown, as_json, "No saved clusters. Add one with: rnowflow login ADDRESS")


def _host_of(url: str, what: str) -> str:
    try:
        parts = urlsplit(url)
        if (
            parts.scheme in ("http", "https")
            and parts.hostname
            and parts.port != 0
            and url.isascii()
            and " " not in url
        ):
            return parts.hostname
    except ValueError:
        pass
    raise Refused(f"{what} {url!r} is not a URL" if url else f"{what} is missing", f"write it as {_EXAMPLE}")


def _check_mlflow(uri: str) -> None:
    if not uri.startswith(("http:", "https:")):
        if "://" not in uri and not uri.startswith("databricks"):
            raise Refused(f"the MLflow URI {uri!r} has no scheme", "write http://HOST:PORT, or a database's URI")
        log.warning("The MLflow URI names no server, so only the cluster can check it, when a run starts.")
        return
    _host_of(uri, "the MLflow URI")
    parts = urlsplit(uri)
    try:
        urlopen(
            f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}/health", timeout=20
        ).close()
    except OSError as error:
        if not (isinstance(error, HTTPError) and error.code in (401, 403)):  # it is there, and wants credentials
            raise Refused(
                f"no MLflow server answers at {uri}: {error}", "correct --mlflow-uri, or leave it out"
            ) from error
