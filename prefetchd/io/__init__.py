"""All that touches a mount. But for `mountinfo`, only a worker process may use it."""
