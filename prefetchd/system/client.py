"""obstore's client for one bucket, with the keys, region and endpoint that Lance would use."""

import os
from typing import Any

from ..errors import MountError
from .aws import profile_settings
from .faults import StoreFault, fault_of

_VARIABLES = {"s3": "AWS_", "az": "AZURE_", "gs": "GOOGLE_"}
_WAITS = {"READ_TIMEOUT": "30s", "TIMEOUT": "1h"}  # for silence, and for a block on a slow link


class Client:
    """Thread-safe. Take `store` anew for each request."""

    def __init__(self, url: str) -> None:
        """`url` is the bucket's own. Raises MountError for settings that cannot work."""
        from obstore.store import from_url

        prefix = _VARIABLES[url[:2]]
        # As variables, since `client_options` would replace all that the user's variables say.
        for name, value in [
            *((prefix + key, wait) for key, wait in _WAITS.items()),
            *os.environ.items(),
        ]:
            if name.startswith(prefix):
                os.environ[name] = value.strip()  # a line end would go into a header
        # The library's retries reuse a request's signature, so they cannot go on for long.
        options: dict[str, Any] = {"retry_config": {"max_retries": 0}}
        options |= profile_settings() if url.startswith("s3:") else {}
        try:
            self.store: Any = from_url(url, **options)
        except Exception as error:
            raise MountError(f"cannot use {url}: {fault_of(error).strerror}", url) from None
        self.lists_in_order = not url.endswith("--x-s3")

    def fault(self, error: Exception) -> StoreFault:
        """What a request's exception means. It may have come from signing in."""
        return fault_of(error)

    def recover(self, used: Any, fault: StoreFault) -> bool:
        """Whether a request that failed so on the store `used` should be repeated at once."""
        return False
