"""Decides what to read, and what may be said of it. No I/O, clock or lock is in here.

An object's fields are assigned only in the file that defines it. Other files tell it what has
happened, through its methods. docs/architecture.md explains the words.
"""
