"""One plain HTTP request, for what obstore cannot ask, or whose answer's headers it drops."""

from collections.abc import Mapping
from typing import Any, NamedTuple

_SECONDS = 10


class Answer(NamedTuple):
    status: int  # 0 if there was none
    headers: Any
    data: bytes


def ask(
    method: str,
    url: str,
    body: bytes | None = None,
    headers: Mapping[str, str] | None = None,
    proxy: str | None = None,
) -> Answer:
    """Follows no redirect. Without `proxy`, it heeds HTTPS_PROXY and the like."""
    import http.client
    import urllib.request as web

    opener = web.OpenerDirector()
    proxies = web.ProxyHandler({"http": proxy, "https": proxy} if proxy else None)
    for handler in (proxies, web.HTTPHandler(), web.HTTPSHandler(), web.UnknownHandler()):
        opener.add_handler(handler)
    try:
        request = web.Request(url, body, dict(headers or {}), method=method)
        with opener.open(request, timeout=_SECONDS) as answer:
            return Answer(answer.status, answer.headers, answer.read())
    except (OSError, http.client.HTTPException):
        return Answer(0, {}, b"")
