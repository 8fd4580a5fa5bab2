"""This package traces a task on Linux, with ptrace and a filter that stops only certain calls."""
