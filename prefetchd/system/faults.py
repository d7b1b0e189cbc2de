"""What a failed request to a store means, in words that hold no secret.

obstore gives most failures one type, so their kinds are told from its text here, and nowhere else.
"""

import errno
import html
import os
import re
from enum import Enum

_LONGEST_CAUSE = 400
_PASSING_STATUSES = {408, 429, *range(500, 600)} - {501, 505, 511}
_PASSING_CODES = {"RequestTimeout", "SlowDown", "OperationAborted"}  # also with a status of 4xx
_OF_THE_LINK = re.compile(
    r"kind: (Connect|Request|Timeout|Interrupted)|timed? ?out|connection (closed|reset|refused)"
    r"|IncompleteMessage|IncompleteBody|UnexpectedEof|broken pipe|error sending request",
    re.IGNORECASE,
)
_LASTING = {
    r"BadScheme": "its endpoint is plain HTTP; set AWS_ALLOW_HTTP=true to allow that",
    r"builder error": "no HTTP client can be made; check the endpoint, and install ca-certificates",
    r"InvalidCertificate": "its TLS certificate is not trusted; name its issuer in SSL_CERT_FILE",
    r"InvalidContentType|corrupt message": "its endpoint does not speak TLS; write it with http://",
    r"non-partial response": "the store ignores byte ranges; check the endpoint, and any proxy",
    r"TooManyRedirects|too many redirects": "the store redirects in a loop; check the endpoint",
    r"invalid list response": "its answer to a listing is no listing; check the endpoint",
}


class Outlook(Enum):
    PASSING = "may pass, however long it lasts"
    UNKNOWN = "is worth a few more tries"
    LASTING = "cannot be mended by a retry"


class StoreFault(OSError):
    """`status` and `code` are the store's, such as 400 and ExpiredToken, if it gave them."""

    def __init__(self, cause: str, outlook: Outlook, status: int = 0, code: str = "") -> None:
        self.cause = scrubbed(cause)
        super().__init__(errno.EIO, self.cause)
        self.outlook, self.status, self.code = outlook, status, code

    @property
    def is_refusal(self) -> bool:
        return self.status in (401, 403)

    @property
    def fix(self) -> str:
        """The end of a message about it."""
        if self.code == "InvalidObjectState":
            return "; restore it from its archive"
        if self.code == "RequestTimeTooSkewed":
            return "; set this machine's clock"
        if self.is_refusal:
            return "; check the keys, and that they may read it"
        if self.status == 404:
            return "; check the bucket's name, and the endpoint"
        return "; check the endpoint, or try again later" * (self.outlook is Outlook.PASSING)


def scrubbed(text: str) -> str:
    text = re.sub(r"\w+://\S*[@?]\S*", "", text)
    for name, value in os.environ.items():
        if len(value := value.strip()) > 5 and re.search("KEY|SECRET|TOKEN|PASSWORD", name.upper()):
            text = text.replace(value, f"${name}")
    return " ".join(text.split())[:_LONGEST_CAUSE]


def _of_answer(text: str, status: int, phrase: str) -> StoreFault:
    code = "".join(re.findall(r"<Code>(\w+)</Code>", text)[:1])
    reasons = re.findall(r'<Message>([^<\n]+)|"message": *"([^"\n]+)', text)[:1]
    reason = "".join(f" ({html.unescape(''.join(own)).strip()})" for own in reasons)
    may_pass = status in _PASSING_STATUSES or code in _PASSING_CODES
    cause = f"the store answers {status} {code or phrase.strip()}{reason}"
    return StoreFault(cause, Outlook.PASSING if may_pass else Outlook.LASTING, status, code)


def fault_of(error: Exception) -> StoreFault:
    text = str(error)
    if answer := re.search(r"status code: (\d{3}) ([A-Za-z ]*)", text):
        return _of_answer(text, int(answer[1]), answer[2])
    for sign, cause in _LASTING.items():
        if re.search(sign, text):
            return StoreFault(cause, Outlook.LASTING)
    if "redirect without LOCATION" in text:
        cause = "the store says that the bucket is in another region; set AWS_REGION"
        return StoreFault(cause, Outlook.LASTING, 301)
    if re.search(r"169\.254\.|metadata\.google", text):
        return StoreFault(
            "no keys are set, and no cloud metadata service gives any", Outlook.UNKNOWN
        )
    cause = re.sub(r"\w+://\S+( in \S+)?", "", text.partition("\n")[0]).rpartition(" - ")[2]
    cause += "".join(f" ({reason})" for reason in re.findall(r'message: "([^"]+)"', text)[-1:])
    return StoreFault(cause, Outlook.PASSING if _OF_THE_LINK.search(text) else Outlook.UNKNOWN)


def is_bad_name(error: Exception) -> bool:
    """Whether obstore would not even ask for the key, which no listing could show either."""
    return "Could not parse path" in str(error)
