"""A read-only block cache over any directory, as a FUSE mount. It knows nothing of plans."""
