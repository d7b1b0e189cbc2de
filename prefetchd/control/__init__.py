"""How the daemon is spoken to: its socket, its metrics and systemd."""
