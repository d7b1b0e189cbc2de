"""The URLs of buckets, as people write them."""

import re

from ..errors import UsageError

_SCHEMES = ("s3", "gs", "az")


def is_url(text: str) -> bool:
    return bool(re.match(r"\s*(?!file://)[A-Za-z][\w+.-]*://", text))


def bucket_url(text: str) -> str:
    """One spelling for a place in a bucket. No message repeats a part that may be a secret."""
    scheme, _, rest = text.strip().partition("://")
    bucket, _, prefix = rest.partition("/")
    if scheme.lower() not in _SCHEMES:
        raise UsageError(
            f"{scheme}:// is not a kind of bucket that prefetchd knows; use s3, gs or az"
        )
    if "@" in bucket or ":" in bucket or re.search(r"\?.*=", rest):
        raise UsageError(
            "a bucket's URL takes no keys, port or options; write it as s3://BUCKET/PREFIX, and "
            "give the rest in variables such as AWS_ENDPOINT and AWS_ACCESS_KEY_ID"
        )
    names = [name for name in prefix.split("/") if name]
    if (
        not re.fullmatch(r"[\w.-]+", bucket, re.ASCII)
        or {".", ".."} & set(names)
        or not rest.isprintable()
    ):
        raise UsageError(f'"{text}" names no place in a bucket; write it as s3://BUCKET/PREFIX')
    return "/".join([f"{scheme.lower()}://{bucket}", *names])


def split_url(url: str) -> tuple[str, str]:
    """The bucket's own URL, and the key within it. A path is a key of the bucket with no name."""
    if url.startswith("/") or not url:
        return "", url[1:]
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.partition("/")
    return f"{scheme}://{bucket}", key
