"""What several processes share of the system: its mounts, its files and its service manager."""
