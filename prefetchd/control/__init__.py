"""How the daemon is spoken to: its socket and its metrics."""
