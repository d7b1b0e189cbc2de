"""The long-running process: workers, holds, signals and requests. It touches no mount."""
