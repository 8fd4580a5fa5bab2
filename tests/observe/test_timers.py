"""A reading of the clock is harmless only if it can be followed to a difference or a log."""

import pytest

TOP = """
    import contextlib, dataclasses, io, json, logging, time
    from datetime import datetime, timedelta
    from time import time as now
    import helpers
    logger = logging.getLogger(__name__)

    def reading(): return time.time()
    def stamp(): return datetime.now().strftime("%H:%M")
    def age(moment): return time.time() - moment

    class Meter:
        def __init__(self): self.start, self.laps = None, {}
        def begin(self, name):
            self.start = time.time()
            self.laps[name] = time.time()
        def end(self, name): return time.time() - self.start, time.time() - self.laps[name]

    class Monitor:
        def __init__(self, since): self.origin = since
        def report(self): return time.time() - self.origin

    class Dumped:
        def __init__(self): self.opened = time.time()
        def fields(self): return time.time() - self.opened, vars(self)

    def settings(kind): return dict(kind.__dict__)

    class Record:
        def __init__(self): self.created = time.time()

    @dataclasses.dataclass
    class Trial:
        started: float = 0
        def begin(self):
            self.started = time.time()
            return self
        def seconds(self): return time.time() - self.started

    def rows(): yield time.time()

    @contextlib.contextmanager
    def timed():
        began = time.time()
        yield
        logger.info("%.1f s", time.time() - began)
"""
HARMLESS = [
    "a = time.time(); b = now(); return b - a",
    "t = time.time(); t = time.time() - t; return t",
    "a, b = time.time(), time.time(); return round(b - a, 2)",
    "a = int(time.time() * 1000); return int(time.time() * 1000) - a",
    "a = datetime.now(); return (datetime.now() - a).total_seconds()",
    "a = reading(); return reading() - a",
    "start = time.time(); return helpers.since(start)",
    "m = Meter(); m.begin('x'); return m.end('x')",
    "with timed(): pass",
    "a = time.time(); b = time.time(); return helpers.between(a, b)",
    "t = [time.time()]; t.append(time.time()); return t[-1] - t[0]",
    "return Monitor(time.time()).report()",
    "unused = time.time()",
    "with open('train_log.txt', 'a') as f: f.write(stamp())",
    "deadline = time.time() + 0.001\nwhile time.time() < deadline: pass",
    "last = 0\nfor _ in range(2):\n  if time.time() - last > 9: last = time.time()",
    "print(f'{stamp()} done'); logger.warning('at %s', datetime.now().isoformat())",
    "line = '[' + time.ctime() + '] done'; print(line, file=sys.stderr)",
    "print('ends at', datetime.now() + timedelta(seconds=5))",
    "with open('train.log', 'a') as f: f.write(json.dumps({'at': time.time()}))",
]
DATES = [
    "return time.time() - 7 * 86400",
    "return age(1e9)",
    "return age(time.time()), age(1e9)",
    "cutoff = time.time() - 86400; return [n for n in (1e9, 2e9) if n > cutoff]",
    "a = time.time(); print(time.time() - a); return a",
    "return Record().created",
    "return stamp()",
    "at = time.time(); return at - at // 86400 * 86400",
    "a = time.time(); return helpers.between(a, time.time()), helpers.between(1e9, time.time())",
    "return helpers.when() - helpers.when(1e9)",
    "return Dumped().fields()",
    "meta = {}; meta['at'] = time.time(); print(time.time() - meta['at']); return meta",
    "return dataclasses.asdict(Trial().begin())",
    "return helpers.Run().began",
    "last = helpers.LAST\nif last is None: last = time.time()\nreturn time.time() - last",
    "at = datetime.now(); return (at - at.replace(month=1, day=1)).days",
    "cutoff = time.time(); return helpers.keep('at > @cutoff')",
    "day = datetime.now(); return '{}'.format(locals()) > ''",
    "return list(rows())",
    "meta = {}; meta['at'] = time.time(); return meta",
    "rows = []; rows.append(time.time()); return rows",
    "if datetime.now().weekday() == 0: return 1",
    "Path(f'model_{int(time.time())}.pt').touch()",
    "with open('out.csv', 'w') as f: print(datetime.now(), file=f)",
    "with contextlib.redirect_stdout(io.StringIO()): print(datetime.now())",
    "return helpers.keep(time.time())",
    "return eval('time.time()')",
    "a = time.time(); return time.time() % 60 - a % 60",
]
HELPERS = """
    import time
    def since(moment): return time.time() - moment
    def between(first, last): return last - first
    def when(given=None): return given or time.time()
    LAST = None
    class Run:
        def __init__(self): self.began = time.time()
        def seconds(self): return time.time() - self.began
    def keep(moment): return [moment]
"""


@pytest.mark.parametrize("body", HARMLESS + DATES)
def test_a_reading_counts_unless_it_is_a_timer_or_a_stamp(fallback, body):
    fallback.write("helpers.py", HELPERS)
    kinds = {kind for kind, _ in fallback.run(body, TOP).uncheckable}
    assert kinds == ({"clock"} if body in DATES else set())


@pytest.mark.parametrize(
    ("body", "counts"),
    [
        ("return datetime.fromtimestamp(9)", True),
        ("return datetime(2020, 1, 2).timestamp()", True),
        ("return time.localtime(9)", True),
        ("return datetime.fromtimestamp(9, UTC).timestamp()", False),
        ("print(datetime.fromtimestamp(9))", False),
    ],
)
def test_local_time_depends_on_the_zone(fallback, body, counts):
    outcome = fallback.run(body, "import time\nfrom datetime import UTC, datetime")
    assert ("TZ" in outcome.observation.library_env) == counts
