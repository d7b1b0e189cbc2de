"""Which region a bucket on S3 is in."""

import re
from typing import Any

from ...settings.storage import is_true
from ..faults import StoreFault
from . import web

_NAME = r"[\w-]{1,64}"  # it goes into a host's name
_CODES = {
    "",  # the answer to a HEAD has no body
    "AuthorizationHeaderMalformed",
    "IllegalLocationConstraintException",
    "InvalidRegion",
    "PermanentRedirect",
}


def may_be_wrong(fault: StoreFault) -> bool:
    return fault.status == 301 or (fault.status == 400 and fault.code in _CODES)


def by_header(config: dict[str, str]) -> str | None:
    """S3 names it to anyone, even in a refusal."""
    bucket, url = config["aws_bucket"], config.get("aws_endpoint", "").rstrip("/")
    if not url:  # a dot in a bucket's name does not match the certificate of its own host
        url = f"https://s3.amazonaws.com/{bucket}" if "." in bucket else ""
    elif not is_true(config.get("aws_virtual_hosted_style_request")):
        url += f"/{bucket}"
    url = url or f"https://{bucket}.s3.amazonaws.com"
    answer = web.ask("HEAD", url, proxy=config.get("aws_proxy_url"))
    named: str = answer.headers.get("x-amz-bucket-region", "")
    return named if re.fullmatch(_NAME, named) else None


def by_error(store: Any) -> str | None:
    """Other stores name it only in their answer to a GET that was signed for another."""
    from obstore.exceptions import BaseError

    try:
        store.get("prefetchd-region", options={"range": (0, 1)})
    except (BaseError, OSError, ValueError) as error:
        if named := re.search(
            f"<Region>({_NAME})</Region>|expecting \\W*(?:apos;|#39;)?({_NAME})", str(error)
        ):
            return named[1] or named[2]
    return None
