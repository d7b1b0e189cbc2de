"""How to read so that each kind of mount caches, and how to tell that it did."""

from ...model import Limits
from ...system.mountinfo import MountEntry
from .base import Finding, Profile

__all__ = ["Finding", "Profile", "profile_for"]


def profile_for(entry: MountEntry, limits: Limits) -> Profile:
    """Each profile is imported on first use, to start quickly."""
    if entry.is_local:
        from .local import Local

        return Local(entry, limits)
    if entry.type == "fuse.juicefs":
        from .juicefs import JuiceFS

        return JuiceFS(entry, limits)
    if entry.type == "fuse.rclone":
        from .rclone import Rclone

        return Rclone(entry, limits)
    if entry.type == "fuse.prefetchd":
        from .builtin import BuiltIn

        return BuiltIn(entry, limits)
    from .documented import documented_profile

    return documented_profile(entry, limits) or Profile(entry, limits)
