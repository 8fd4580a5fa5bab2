from stepwell.reports.progress import Progress


def test_a_pipe_gets_a_progress_bar_now_and_then_and_its_last_state(capsys):
    progress = Progress()
    for data in (b"start\r\n\n", b"\r10%\r", b"20%\r", b"90%\r100%\nend"):
        progress.output("fit", data)
    lines = [line.removeprefix("fit | ") for line in capsys.readouterr().err.splitlines()]
    assert lines == ["start", "", "10%", "100%", "end"]
