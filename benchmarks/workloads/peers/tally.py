"""Every step of every tool calls `tally`, so the file's size is the number of executions."""


def tally() -> None:
    with open("tally.log", "ab") as file:
        file.write(b".")
