"""This package looks after a whole store: `gc` removes what may go, and `verify` finds damage."""
