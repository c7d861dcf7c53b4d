"""Checks a cluster before it is saved, and selects and forgets saved clusters."""

import logging
from dataclasses import dataclass
from urllib.parse import urlsplit

from rnowflow import __version__
from rnowflow.errors import Refused
from rnowflow.remote.accounts import Account, Accounts
from rnowflow.remote.jobs import JobsClient, Unreachable
from rnowflow.utils.machine import is_loopback

log = logging.getLogger(__name__)

EXAMPLE_ADDRESS = "http://HOST:8265"

_MLFLOW_SECONDS = 20


@dataclass(frozen=True)
class Login:
    """A cluster that has been checked, saved and selected."""

    name: str
    ray_version: str


def log_in(address: str, token: str, *, mlflow_uri: str | None, name: str | None, python: str) -> Login:
    """Check the Jobs server, the token, rnowflow on the head node and MLflow. Save them only if all work."""
    address = address.rstrip("/")
    host = host_of(address)
    if not (token.isascii() and token.strip().isprintable()):
        raise Refused("the token holds characters that are not printable ASCII", "copy it again")
    account = Account(name or urlsplit(address).netloc, address, token.strip() or None, mlflow_uri, python)
    accounts = Accounts.load()
    if token and address.startswith("http:") and not is_loopback(host):
        log.warning("The token travels unencrypted. Outside a private network, use https or an SSH tunnel.")
    client = JobsClient(account)
    try:
        ray_version = client.ray_version()
        cluster_version = client.call("ask", "--version").version
    except (Unreachable, KeyError, TypeError) as error:
        raise Refused(str(error), f"give the address of Ray's dashboard, such as {EXAMPLE_ADDRESS}") from error
    if mlflow_uri:
        _check_mlflow(mlflow_uri)
    if cluster_version != __version__:
        log.warning(
            "The cluster has %s, and this machine has rnowflow %s. Runs there follow the cluster's version.",
            f"rnowflow {cluster_version}" if cluster_version else "an older rnowflow",
            __version__,
        )
    accounts.saved[account.name], accounts.selected = account, account.name
    accounts.save()
    return Login(account.name, ray_version)


def log_out(name: str | None, *, everywhere: bool = False) -> list[str]:
    """Forget the named cluster, all of them, or by default the selected one. Return the names forgotten."""
    accounts = Accounts.load()
    if name and everywhere:
        raise Refused("--all and a name both choose the clusters", "keep one of them")
    chosen = name or accounts.selected
    forgotten = list(accounts.saved) if everywhere else [accounts.named(chosen).name] if chosen else []
    for cluster in forgotten:
        del accounts.saved[cluster]
    if accounts.selected not in accounts.saved:
        accounts.selected = None
    accounts.save()
    return forgotten


def select_cluster(name: str) -> None:
    accounts = Accounts.load()
    accounts.selected = accounts.named(name).name
    accounts.save()


def host_of(url: str, subject: str = "the Ray Jobs address") -> str:
    """Return the host of an HTTP URL, and refuse anything else. `subject` names the URL in the refusal."""
    try:
        parts = urlsplit(url)
        is_plain = url.isascii() and " " not in url
        if is_plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.hostname
    except ValueError:
        pass
    cause = f"{subject} {url!r} is not a URL" if url else f"{subject} is missing"
    raise Refused(cause, f"write it as {EXAMPLE_ADDRESS}")


def _check_mlflow(uri: str) -> None:
    import httpx2

    from rnowflow.utils.http import client_for

    if not uri.startswith(("http:", "https:")):
        if "://" not in uri and not uri.startswith("databricks"):
            raise Refused(f"the MLflow URI {uri!r} has no scheme", "write http://HOST:PORT, or a database's URI")
        log.warning("The MLflow URI names no server, so only the cluster can check it, when a run starts.")
        return
    host_of(uri, "the MLflow URI")
    parts = urlsplit(uri)
    health = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}/health"
    fix = "correct --mlflow-uri, or leave it out"
    try:
        with client_for(health, timeout=_MLFLOW_SECONDS) as client:
            response = client.get(health)
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise Refused(f"no MLflow server answers at {uri}: {error}", fix) from error
    # A server that asks for credentials, or redirects to a sign-in page, is there.
    if response.is_error and response.status_code not in (401, 403):
        raise Refused(f"no MLflow server answers at {uri}: its /health returned {response.status_code}", fix)
