import datetime

import pytest

TOP = """
    import dataclasses, logging, pickle, time
    from datetime import date, datetime
    from time import strftime
    now = datetime.now
    unpickled = type(lambda: 0)((lambda: now()).__code__, {"now": now})

    def stamp(clock=date.today):
        return clock()

    @dataclasses.dataclass
    class Stamp:
        at: datetime = dataclasses.field(default_factory=datetime.now)
"""


@pytest.mark.parametrize(
    ("body", "subject"),
    [
        ("datetime.now()", "datetime.now"),
        ("now()", "datetime.now"),
        ("unpickled()", "datetime.now"),
        ("stamp()", "date.today"),
        ("Stamp().at", "datetime.now"),
        ("datetime.utcnow()", "datetime.utcnow"),
        ("datetime.today()", "datetime.today"),
        ("date.today()", "date.today"),
        ("strftime('%Y')", "time.strftime"),
        ("time.localtime()", "time.localtime"),
        ("time.gmtime(None)", "time.gmtime"),
        ("time.ctime()", "time.ctime"),
        ("time.time() - 7 * 86400", "time.time"),
        ("time.time_ns()", "time.time_ns"),
        ("time.clock_gettime(time.CLOCK_REALTIME)", "time.clock_gettime"),
    ],
)
def test_asking_for_the_date(bench, body, subject):
    assert bench.run(f"return {body}", TOP).uncheckable == {("clock", subject)}


def test_timers_logging_and_given_times_are_no_reads(bench):
    body = """
        time.time(), time.time_ns(), time.perf_counter()
        strftime("%Y", time.gmtime(0)), date(2020, 1, 2).strftime("%Y"), datetime.fromtimestamp(9)
        logging.basicConfig(format="%(asctime)s %(message)s")
        logging.warning("done")
    """
    assert not bench.run(body, TOP).uncheckable


def test_types_and_errors_are_unchanged(bench):
    body = """
        class Mine(datetime): pass
        assert type(Mine.now()) is Mine and os.stat in os.supports_dir_fd
        assert pickle.loads(pickle.dumps(strftime)) is time.strftime
        try:
            datetime.now("UTC")
        except TypeError:
            return datetime.now(), date.today()
    """
    assert list(map(type, bench.run(body, TOP).value)) == [datetime.datetime, datetime.date]


@pytest.mark.slow
def test_pandas_and_numpy(bench):
    asking = ["pd.Timestamp.now()", "pd.Timestamp.today()", "pd.Timestamp('now')"]
    asking += ["pd.to_datetime('today')", "pd.date_range(end='today', periods=2)"]
    quiet = ["pd.Timestamp('Jan 5 2020')", "pd.to_datetime(['1/2/2020'])", "pd.Period('2020Q1')"]
    bench.step("return str(eval(text))", "import pandas as pd", "text")
    bench.start([[text] for text in asking + quiet])
    flagged = [bool(outcome.uncheckable) for outcome in bench.finish()]
    assert flagged == [True] * len(asking) + [False] * len(quiet)
