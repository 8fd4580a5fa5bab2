import pytest

from stepwell.model.names import StepIds, folder_name, suggest


def test_step_ids_are_distinct_also_where_case_is_ignored():
    ids = StepIds()
    assert [ids.next(name) for name in ("a", "a-2", "a", "A")] == ["a", "a-2", "a-3", "A-4"]


@pytest.mark.parametrize(
    ("name", "folder"),
    [("../x", ".._x"), ("..", "__"), ("a\nb", "a_b"), ("é" * 99, "é" * 75), ("5% #数", "5% #数")],
)
def test_a_folder_name_is_one_path_component(name, folder):
    assert folder_name(name) == folder


def test_a_suggestion_guesses_only_what_is_near():
    assert suggest("trian", ["train"], "steps") == "Did you mean 'train'? The steps are: train."
    assert suggest("x", ["train"], "steps") == "The steps are: train."
    assert suggest("x", [], "steps") == "There are no steps."
