"""The URLs of buckets, as people write them."""

import re
from urllib.parse import quote, unquote

from ..errors import UsageError

STORES = {"s3": "aws", "gs": "google", "az": "azure", "abfss": "azure"}


class _Decoded(str):
    """A URL whose escapes are undone, so that a `%` that is left in it is part of a name."""


def is_url(text: str) -> bool:
    return bool(re.match(r"\s*(?!file://)[A-Za-z][\w+.-]*://", text))


def scheme_of(url: str) -> str:
    return url.strip().partition("://")[0].lower() if is_url(url) else ""


def is_cacheable(url: str) -> bool:
    """Lance opens other schemes too, such as hf:// and s3+ddb://."""
    return scheme_of(url) in STORES


def bucket_url(text: str) -> str:
    """One spelling for a place in a bucket. No message repeats a part that may be a secret.

    Its own result passes through unchanged. A copy of that, as from JSON, needs `as_written`.
    """
    if isinstance(text, _Decoded):
        return text
    scheme, rest = scheme_of(text), text.strip().partition("://")[2]
    bucket, _, prefix = rest.partition("/")
    if scheme not in STORES:
        raise UsageError(
            f"{scheme}:// is not a kind of bucket that prefetchd knows; use s3, gs, az or abfss"
        )
    has_account = STORES[scheme] == "azure" and bucket.count("@") == 1
    if ("@" in bucket and not has_account) or ":" in bucket or re.search(r"\?.*=", rest):
        raise UsageError(
            "a bucket's URL takes no keys, port or options; write it as s3://BUCKET/PREFIX, and "
            "give the rest in variables such as AWS_ENDPOINT and AWS_ACCESS_KEY_ID"
        )
    prefix = unquote(prefix, errors="surrogateescape")  # which is not printable
    names = [name for name in prefix.split("/") if name]
    if (
        not re.fullmatch(r"[\w.-]+(@[\w.-]+)?", bucket, re.ASCII)
        or {".", ".."} & set(names)
        or not prefix.isprintable()
    ):
        raise UsageError(f'"{text}" names no place in a bucket; write it as s3://BUCKET/PREFIX')
    if has_account and "." not in bucket.partition("@")[2]:
        bucket += ".blob.core.windows.net"  # Lance's client needs the whole host
    return _Decoded("/".join([f"{scheme}://{bucket}", *names]))


def as_written(url: str) -> str:
    """What Lance, or `bucket_url`, must be given to arrive at this decoded URL."""
    if not is_cacheable(url):
        return url
    return re.sub(r"%(?=[0-9A-Fa-f]{2})|[#?]| $", lambda sign: quote(sign[0]), str(url))


def split_url(url: str) -> tuple[str, str]:
    """The bucket's own URL, and the key within it. A path is a key of the bucket with no name."""
    if url.startswith("/") or not url:
        return "", url[1:]
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.partition("/")
    return f"{scheme}://{bucket}", key


def on_a_jobs_mount(url: str) -> str:
    """Where that shows a URL or a path: under `SCHEME.BUCKET`, or under `file`."""
    return url.replace("://", ".", 1) if is_url(url) else f"file{url}"
