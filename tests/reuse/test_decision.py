"""The reuse decision, made in this process against a real store."""

import time

import pytest

from stepwell.authoring.actions import Action, DeclaredCode
from stepwell.fingerprint.project import Project
from stepwell.fingerprint.state.states import CallStates
from stepwell.model import debug, serial
from stepwell.model.graph import Node
from stepwell.model.options import Options
from stepwell.model.reads import CLOCK, UNKNOWN, Read
from stepwell.model.records import Result, StoredFile
from stepwell.reuse.current import CurrentState
from stepwell.reuse.decision import ReuseDecider
from stepwell.reuse.kinds import READ_KINDS
from stepwell.reuse.tasks import PYTHON, RULES, Call
from stepwell.reuse.visibility import TargetVisibility
from stepwell.reuse.wording import sentence
from stepwell.reuse.written import Touched
from stepwell.store import trees
from stepwell.store.store import Store


class Script(Action):
    def __init__(self, text):
        self.code = DeclaredCode("script", text, text)


class Workspace:
    """A project with a store, in which results are stored as if their tasks had run."""

    def __init__(self, root):
        self.root = root
        Store(".stepwell", root, create=True).close()  # A new store is known to have no history.
        self.store = Store(".stepwell", root, create=True)
        states = CallStates(root, has_entry=True)
        self.current = CurrentState.of_loaded(self.store, Project(root), {}, {}, states)
        self.decider = ReuseDecider(self.current)

    def write(self, name, text):
        (self.root / name).parent.mkdir(exist_ok=True)
        (self.root / name).write_text(text)

    def task(self, x=1, code="v1", options=None, **fields):
        arguments = {"x": trees.json_value(serial.dumps(x), str(self.root))}
        node = Node("train", "step", Options("train", **options or {}), arguments, "")
        facts = dict.fromkeys(["step_id", "step_name", "experiment", "status"], "train")
        usual = {"labels": {}, "metrics": dict, "facts": facts | {"run_id": "now"}, "folder": "f"}
        call = Call(node=node, function=Script(code), fixed=arguments, **usual | fields)
        return self.current.keys.task(call)

    def ran(self, task, *reads, run_id="before", **fields):
        """Store a result. A read that is given without a state gets the present one."""
        result = Result(
            key=task.key,
            python=PYTHON,
            rules=RULES,
            code=self.store.objects.put(task.code.description),
            inputs=self.current.keys.inputs(task),
            run_id=run_id,
            step_id="train",
            seconds=1,
            reads=[r if isinstance(r, Read) else self.current.read(*r, task) for r in reads],
            **{"finished": time.time()} | fields,
        )
        self.store.results.put([result])
        self.store.results.note_key("train", task.key)
        self.decider = ReuseDecider(self.current)  # A run reads a step's history once.
        return result

    def stored(self, name, text):
        return StoredFile(name, self.store.objects.put(text.encode()), len(text))

    def decide(self, task):
        (decision,) = self.decider.decide([task])
        assert bool(decision.result) != bool(decision.reasons)
        return decision

    def why(self, task):
        return [sentence(reason) for reason in self.decide(task).reasons]


@pytest.fixture
def space(tmp_path):
    space = Workspace(tmp_path.resolve())
    space.write("data/a.csv", "1")
    yield space
    space.store.close()


def test_a_miss_names_the_part_of_the_key_that_changed(space):
    assert space.why(space.task()) == ["it has no earlier result"]
    result = space.ran(space.task())
    assert space.decide(space.task()).result == result
    assert space.why(space.task(x=2)) == ["the argument x changed from 1 to 2"]
    assert space.why(space.task(code="v2")) == ["the code of script changed"]
    in_image = space.task(visibility=TargetVisibility(image="sha256:1"))
    assert space.why(in_image) == ["the image was added"]


# Each case has a read, a change that it can't notice, one that it must, and the reason then.
FILE_CASES = [
    ("file", "data/a.csv", ("data/a.csv", "1"), ("data/a.csv", "2"), "file data/a.csv changed"),
    ("size", "data/a.csv", ("data/a.csv", "2"), ("data/a.csv", "22"), "file data/a.csv changed"),
    ("filled", "data/a.csv", ("data/a.csv", "22"), ("data/a.csv", ""), "file data/a.csv changed"),
    ("path", "data/b.csv", ("data/c.csv", ""), ("data/b.csv", ""), "file data/b.csv was added"),
    ("link", "data/b.csv", ("data/c.csv", ""), ("data/b.csv", ""), "file data/b.csv was added"),
    ("listing", "data", ("data/a.csv", "2"), ("data/b.txt", ""), "listing of data changed"),
    ("glob", "data/*.csv", ("data/b.txt", ""), ("data/b.csv", ""), "listing of data/*.csv changed"),
    ("glob", "*.csv", ("b.txt", ""), ("b.csv", ""), "listing of *.csv changed"),
]


@pytest.mark.parametrize(("kind", "subject", "harmless", "change", "reason"), FILE_CASES)
def test_a_read_notices_what_it_saw_and_no_more(space, kind, subject, harmless, change, reason):
    space.ran(space.task(), (kind, subject))
    space.write(*harmless)
    assert space.why(space.task()) == []
    space.write(*change)
    assert space.why(space.task()) == [f"the {reason}"]


def test_each_task_has_its_own_answer_to_a_read_of_the_run(space):
    space.ran(space.task(labels={"team": "a"}), ("label", "team"))
    same, other = space.task(labels={"team": "a", "day": "2"}), space.task(labels={"team": "b"})
    hit, miss = space.decider.decide([same, other])
    assert hit.result
    assert sentence(*miss.reasons) == "the label team changed from 'a' to 'b'"


def test_an_earlier_result_of_the_key_serves_once_its_reads_hold_again(space):
    space.ran(space.task(), ("file", "data/a.csv"), run_id="first")
    space.write("data/a.csv", "22")
    space.ran(space.task(), ("file", "data/a.csv"), run_id="second")
    space.write("data/a.csv", "1")
    assert space.decide(space.task()).result.run_id == "first"


@pytest.mark.parametrize("dry", [False, True])
@pytest.mark.parametrize("state", ["same", UNKNOWN])
@pytest.mark.parametrize(
    "target", [TargetVisibility(), TargetVisibility(image="i", same_files=False)]
)
def test_a_read_of_an_unknown_kind_never_holds(space, dry, state, target):
    space.decider = ReuseDecider(space.current, dry=dry)
    task = space.task(options={"cache": True}, visibility=target)
    result = space.ran(task, Read("gpu", "0", state))
    assert space.why(task) == [
        "it read 0 in a way ('gpu') that this version of Stepwell can't check"
    ]
    assert space.decider.is_outdated(result, task)
    space.ran(task, ("file", "data/a.csv"))  # The first result is now an earlier one of its key.
    space.write("data/a.csv", "22")
    assert space.why(task) == ["the file data/a.csv changed"]


def test_the_stored_names_of_the_kinds_stay():
    names = """
        context env file filled glob label library link listing metric metric-step mode module
        output path program remote root seed size stream url
    """
    assert READ_KINDS.keys() >= set(names.split())


@pytest.mark.parametrize(
    ("read", "differs"),
    [
        (("file", "/etc/absent.conf"), {"same_files": False}),
        (("file", "data/a.csv"), {"ships": lambda path, listed: path != "data/a.csv"}),
        (("glob", "data/*.csv"), {"ships": lambda path, listed: (path, listed) != ("data", True)}),
        (("env", "REGION"), {"inherits_env": False}),
        (("library", "msgspec"), {"same_libraries": False}),
        (("program", "sh"), {"env": {"PATH": "/opt"}}),
        (("program", "<environment>/bin/pytest"), {"same_libraries": False}),
    ],
)
def test_a_read_that_only_the_target_can_check_is_left_to_it(space, read, differs):
    space.ran(space.task(), read)
    assert space.why(space.task()) == []
    remote = space.task(visibility=TargetVisibility(**differs))
    assert space.why(remote) == [f"{read[1]} can be checked only on its target"]


def test_a_variable_is_checked_as_the_target_sets_it(space):
    def on(region):
        return space.task(visibility=TargetVisibility({"REGION": region}, inherits_env=False))

    space.ran(on("north"), ("env", "REGION"))
    assert space.why(on("north")) == []
    assert space.why(on("south")) == ["the variable REGION changed"]
    assert space.why(on(None)) == ["the variable REGION is gone"]


def test_only_a_trusted_image_vouches_for_libraries(space):
    pinned = space.task(visibility=TargetVisibility(image="i"))
    space.ran(pinned, Read("library", "no-such-library", "1.0"))
    assert space.why(pinned) == []
    tagged = space.task(visibility=TargetVisibility(image="i", trusts_image=False))
    assert space.why(tagged) == ["the library no-such-library is gone"]


@pytest.mark.parametrize(
    ("options", "reasons"),
    [
        ({}, ["it asks for the date (date.today)"]),
        ({"cache": True}, []),
        ({"max_age": 36_000}, []),
        ({"max_age": 60}, ["its result is 2h old, and max_age=1m"]),
        ({"cache": False}, ["cache=False makes it run"]),
        ({"cache": True, "env": ("REGION",)}, ["the variable REGION was added to `env`"]),
    ],
)
def test_the_options_say_what_is_accepted(space, options, reasons):
    space.ran(space.task(), uncheckable=[CLOCK.of("date.today")], finished=time.time() - 7200)
    assert space.why(space.task(options=options)) == reasons


def test_a_resumed_run_keeps_only_its_own_result_against_a_setting(space):
    task = space.task(forced="--no-cache", resumed=True)
    space.ran(task, run_id="before")
    assert space.why(task) == ["--no-cache makes it run"]
    space.ran(task, run_id="now", uncheckable=[CLOCK.of("date.today")])
    assert space.why(task) == []


def test_damage_in_the_store_makes_the_step_run(space):
    model = space.stored("model.bin", "weights")
    space.ran(space.task(), outputs=[model])
    space.store.objects.local(model.digest).unlink()
    assert space.why(space.task()) == [f"object {model.digest[:12]} is missing in the store"]
    space.store.volume.put(space.store.results.name_of(space.task().key), b"{}")
    assert space.why(space.task()) == ["its record is altered in the store"]


def test_a_hit_puts_a_file_back_but_never_over_the_users_edit(space):
    space.ran(space.task(), written=[space.stored("out.txt", "made")])
    decision = space.decide(space.task())
    assert not (space.root / "out.txt").exists()
    space.decider.apply(decision)
    assert (space.root / "out.txt").read_text() == "made"
    space.write("out.txt", "edited")
    assert space.why(space.task()) == ["out.txt, which it wrote, has changed"]


def test_a_plan_sees_the_files_that_its_hits_would_put_back(space):
    writer, reader = space.task(code="write"), space.task(code="read")
    space.write("out.txt", "made")
    space.ran(writer, written=[space.stored("out.txt", "made")])
    space.ran(reader, ("file", "out.txt"), ("size", "out.txt"), ("glob", "*.txt"))
    (space.root / "out.txt").unlink()

    space.decider = ReuseDecider(space.current, dry=True)
    assert len(space.why(reader)) == 3
    space.decider.apply(space.decide(writer))
    assert space.why(reader) == []
    assert not (space.root / "out.txt").exists()


@pytest.mark.parametrize("read", [("file", "out.txt"), ("listing", "."), ("glob", "*.txt")])
def test_a_file_that_a_hit_puts_in_the_root_calls_for_a_new_decision(space, read):
    touched = Touched()
    touched.add([StoredFile("out.txt")])
    assert touched.bear_on(space.ran(space.task(), read))
    assert not touched.bear_on(space.ran(space.task(), ("listing", "data")))


def test_the_debug_log_explains_a_decision(space, monkeypatch, capfd):
    task = space.task()
    space.ran(task, ("listing", "data"), ("file", "data/a.csv"))
    space.write("data/a.csv", "22")
    monkeypatch.setattr(debug, "_is_on", True)
    space.decide(task)
    lines = capfd.readouterr().err.splitlines()
    assert [line.partition("reuse.decision: ")[2] for line in lines] == [
        f"train: candidate from run before under key {task.key} has 2 reads: "
        "1 differ, first file data/a.csv (the file data/a.csv changed)",
        f"train: key {task.key}: runs, as the file data/a.csv changed",
    ]
