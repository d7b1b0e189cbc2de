"""The extended attributes through which the mount tells others about itself.

This module is the whole contract with the daemon, and imports nothing of the mount.
"""

# On any file or directory: a JSON object of the mount's settings and counters.
STATS = "user.prefetchd.stats"
# On a file, followed by `.FIRST.COUNT`: one byte for each of those blocks, 1 if it is cached.
# Asking counts as a use of the blocks.
HELD = "user.prefetchd.held"
MOST_HELD = 16384
