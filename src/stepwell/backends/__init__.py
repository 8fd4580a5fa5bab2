"""A backend starts jobs on an engine. `protocol` says what it must do, and `registry` finds it."""
