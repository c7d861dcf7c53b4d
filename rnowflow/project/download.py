"""Downloads a URL that a project names, within a size limit and a time limit, and from that host alone."""

import time
from contextlib import closing

import httpx2

from rnowflow import __version__
from rnowflow.utils.http import client_for

_MAX_REDIRECTS = 10
# A compressed body could expand far past the size limit in one chunk.
_HEADERS = {"User-Agent": f"rnowflow/{__version__}", "Accept-Encoding": "identity"}


def download(url: str, max_bytes: int, seconds: float) -> bytes:
    """Return the first `max_bytes` of the body. Raise OSError with a reason that omits the URL and its keys."""
    deadline = time.monotonic() + seconds
    body = bytearray()
    try:
        with (
            client_for(url, headers=_HEADERS, timeout=seconds) as client,
            closing(_open(client, url)) as response,
        ):
            for chunk in response.iter_raw():
                body += chunk
                if len(body) >= max_bytes:
                    break
                if time.monotonic() > deadline:
                    raise TimeoutError
    except (TimeoutError, httpx2.TimeoutException):
        raise OSError(f"the download took more than {seconds:g} s") from None
    except httpx2.ConnectError as error:
        raise OSError(str(error)) from None
    except (httpx2.ReadError, httpx2.RemoteProtocolError):
        raise OSError("the connection broke off") from None
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
        raise OSError(f"the request failed with {type(error).__name__}") from None
    return bytes(body[:max_bytes])


def _open(client: httpx2.Client, url: str) -> httpx2.Response:
    """Return a successful response with its body unread. httpx2 would follow a redirect to any host."""
    request = client.build_request("GET", url)
    if request.url.userinfo:
        raise OSError("a user name in the URL is not supported")
    for _ in range(_MAX_REDIRECTS + 1):
        response = client.send(request, stream=True)
        if response.is_success:
            return response
        response.close()
        if response.next_request is None:
            raise OSError(f"the server answered {response.status_code}")
        target = response.next_request.url
        if target.host != request.url.host or target.scheme not in ("http", "https"):
            raise OSError(
                f"the server redirects to {target.scheme}://{target.host}, which the project doesn't name"
            )
        request = response.next_request
    raise OSError(f"the server redirects more than {_MAX_REDIRECTS} times")
