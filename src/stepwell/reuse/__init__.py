"""This package decides whether a stored result can stand in for a task, and says why not.

Start at `decision`. `tasks` makes the keys, and `kinds` has a class for each kind of read.
"""
