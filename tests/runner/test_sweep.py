import random
from contextlib import closing

import pytest

from stepwell.reuse.written import as_it_is
from stepwell.runner.sweep.arbiter import Arbiter, Collided, Lease, Prepared, Release, Slot
from stepwell.runner.sweep.combinations import combinations
from stepwell.runner.sweep.own_files import OwnFiles
from stepwell.scheduler.dispatch import Capacity
from stepwell.scheduler.messages import Demand
from stepwell.store.store import Store


@pytest.mark.parametrize(
    ("listed", "values"),
    [
        ("0.1, 0.01", ["0.1", "0.01"]),
        ("[1,2],[3]", ["[1,2]", "[3]"]),
        ('{"a": "],"},{}', ['{"a": "],"}', "{}"]),
        ("'a,b',it's", ['"a,b"', "it's"]),
    ],
)
def test_values_are_split_at_the_commas_between_them(listed, values):
    assert combinations([f"x={listed}"], ()) == [{"x": each} for each in values]


def requests_of(run, chance):
    """Yield the requests of a run with three steps. Each lease and slot waits for its answer."""
    files, writers = {}, {}
    for node in "abc":
        key = f"{node}{chance.randrange(2)}"
        yield Lease(node, dict(files), dict(writers))
        yield Lease(node, dict(files), dict(writers), frozenset([key]), key)
        yield Prepared(node)
        for batch in range(chance.randrange(3)):
            yield Slot(batch, node, "", Demand(gpus=run % 2), None, None)
            if chance.random() < 0.2:
                yield Collided(node)
            yield Release(batch)
        if chance.random() < 0.5:
            files["model"], writers[node] = key, key
        yield Release(node)


@pytest.mark.parametrize("seed", range(40))
def test_in_any_order_all_runs_end_and_none_gets_what_another_holds(seed):
    chance = random.Random(seed)
    arbiter = Arbiter(Capacity(2, 2, gpus=["0"]), 4)
    ready = {run: requests_of(run, chance) for run in range(4)}
    waiting, leases, slots, ended = {}, {}, {}, 0
    while ready:
        run = chance.choice(sorted(ready))
        request = next(ready[run], None)
        if isinstance(request, Lease | Slot):
            waiting[run] = ready.pop(run), request
            leases.pop(run, None) if isinstance(request, Lease) else None
        elif isinstance(request, Release):
            (leases if isinstance(request.name, str) else slots).pop(run)
        elif request is None:
            del ready[run]
            ended += 1
        for other, granted in arbiter.handle(run, request) if request else arbiter.end(run):
            ready[other], asked = waiting.pop(other)
            if isinstance(asked, Lease):
                assert not any(each.keys & asked.keys for each in leases.values())
                assert len({e.files["model"] for e in [asked, *leases.values()] if e.files}) < 2
                leases[other] = asked
            else:
                slots[other] = granted
        assert len(slots) <= (1 if any(each.is_alone for each in slots.values()) else 2)
        assert sum(len(each.grant.gpus) for each in slots.values()) <= 1
    assert ended == 4


@pytest.fixture
def store(tmp_path):
    with closing(Store("store", tmp_path, create=True)) as opened:
        yield opened


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_file_is_put_back_as_the_task_left_it_whoever_wrote_next(tmp_path, store, is_edited):
    (root := tmp_path / "root").mkdir()
    (path := tmp_path / "model").write_text("own")
    copy = as_it_is(str(path), root, store)
    path.write_text("another's")
    files = OwnFiles(root, store)
    files.add("train", [copy], [copy.path] * is_edited, [copy])
    files.put_back()
    assert path.read_text() == "own"
