from unicodedata import normalize

import pytest

from stepwell.config.layout import step_folder
from stepwell.model.names import StepIds, folder_name, suggest


def test_step_ids_are_distinct_also_where_case_is_ignored():
    ids = StepIds()
    assert [ids.next(name) for name in ("a", "a-2", "a", "A")] == ["a", "a-2", "a-3", "A-4"]


@pytest.mark.parametrize(
    ("name", "folder"),
    [("../x", ".._x"), ("..", "__"), ("a\nb", "a_b"), ("é" * 75, "é" * 75), ("5% #数", "5% #数")],
)
def test_a_folder_name_is_one_path_component(name, folder):
    assert folder_name(name) == folder


@pytest.mark.parametrize("layout", ["runs/{run_id}/{step_id}", "{step_id}/{run_id}"])
def test_no_two_steps_share_a_folder(layout):
    long = ["é" * 99 + end for end in ("a", "b", "b")] + ["x" * 150] * 2
    names = [*long, "a/b", "a_b", "_store", "__store", "caf\u00e9", "cafe\u0301"]
    ids = map(StepIds().next, names)
    folders = [step_folder(layout, "_store", run_id="r", step_id=each) for each in ids]
    assert len({normalize("NFC", folder).casefold() for folder in folders}) == len(names)
    assert max(len(part.encode()) for each in folders for part in each.split("/")) == 150
    assert not any(folder.startswith("_store/") for folder in folders)


def test_a_suggestion_guesses_only_what_is_near():
    assert suggest("trian", ["train"], "steps") == "Did you mean 'train'? The steps are: train."
    assert suggest("x", ["train"], "steps") == "The steps are: train."
    assert suggest("x", [], "steps") == "There are no steps."
