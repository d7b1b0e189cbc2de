"""The process that touches a mount, and how others talk to it."""
