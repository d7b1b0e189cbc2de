"""Decides what to read, and what may be said of it. No I/O, clock, lock or callback is in here."""
