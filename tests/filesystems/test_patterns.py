import os

import pytest

from stepwell.filesystems.patterns import Pattern, list_local
from stepwell.model.errors import UsageError

FILES = [
    "d/.hidden.csv",
    "d/_SUCCESS",
    "d/a-b.csv",
    "d/a.csv",
    "d/a/_SUCCESS",
    "d/a/sku/1.csv",
    "d/a/x.csv",
    "d/b.txt",
    "d2/a.csv",
]


def make(base, names):
    for name in names:
        (base / name).parent.mkdir(parents=True, exist_ok=True)
        (base / name).touch()


def listed(base, *arguments, skip=(), **options):
    paths = list_local(Pattern(*arguments, **options), base, skip)
    return [str(path.relative_to(base)) for path in paths]


@pytest.mark.parametrize(
    ("where", "include", "exclude", "expected"),
    [
        ("d", [], [], FILES[:-1]),
        ("./d//", [], [], FILES[:-1]),
        ("d/**", [], [], FILES[:-1]),
        ("d/*.csv", [], [], ["d/.hidden.csv", "d/a-b.csv", "d/a.csv"]),
        ("d/?.*", [], [], ["d/a.csv", "d/b.txt"]),
        ("d/[!a].*", [], [], ["d/b.txt"]),
        ("d*/a.csv", [], [], ["d/a.csv", "d2/a.csv"]),
        ("d/*/sku/*.csv", [], [], ["d/a/sku/1.csv"]),
        ("d/a/**/*.csv", [], [], ["d/a/sku/1.csv", "d/a/x.csv"]),
        ("d/a/**.csv", [], [], ["d/a/sku/1.csv", "d/a/x.csv"]),
        ("d/*/", [], ["_*"], ["d/a/sku/1.csv", "d/a/x.csv"]),
        ("d/a.csv", [], [], ["d/a.csv"]),
        ("d/a.csv", [], ["a*"], []),
        ("d/*.CSV", [], [], []),
        ("d/a", ["*.csv"], [], ["d/a/x.csv"]),
        ("d/a", "*.csv", [], ["d/a/x.csv"]),
        ("d/a", ["**/*.csv"], [], ["d/a/sku/1.csv", "d/a/x.csv"]),
        ("d", ["*.txt", "a/sku"], [], ["d/a/sku/1.csv", "d/b.txt"]),
        ("d/*/*", ["*.csv"], [], ["d/a/x.csv"]),
        ("d", [], ["_SUCCESS", "*.csv"], ["d/b.txt"]),
        ("d", ["a/**"], ["sku"], ["d/a/_SUCCESS", "d/a/x.csv"]),
        ("d", ["a/**"], ["a/*.csv", "**/_*"], ["d/a/sku/1.csv"]),
    ],
)
def test_rules(tmp_path, where, include, exclude, expected):
    make(tmp_path, FILES)
    assert listed(tmp_path, where, include, exclude) == expected


def test_a_manifest_is_filtered_by_the_same_rules():
    pattern = Pattern("", ["d/**/*.csv"], [".*", "sku"], literal=True)
    assert list(filter(pattern.matches, FILES)) == ["d/a-b.csv", "d/a.csv", "d/a/x.csv"]


@pytest.mark.parametrize(
    ("where", "prefix"),
    [
        ("s3://id:secret@b/bulk/part-050*", "s3://b/bulk/part-050"),
        ("az://c/*/sku/*.csv", "az://c/"),
        ("data/a[/b]", "data/a[/b]"),
    ],
)
def test_prefix(where, prefix):
    assert Pattern(where).prefix == prefix


def test_brackets_name_what_exists_and_are_wildcards_otherwise(tmp_path):
    base = tmp_path / "my [project] *"
    make(base, ["run[1]/a[2].csv", "run[1]/a2.csv", "run1/b.csv", "run2/c.csv"])
    assert listed(base, "run[1]") == ["run[1]/a2.csv", "run[1]/a[2].csv"]
    assert listed(base, "run[1]/a[2].csv") == ["run[1]/a[2].csv"]
    assert listed(base, "run[12]/*") == ["run1/b.csv", "run2/c.csv"]
    assert listed(base, "*/a[2].csv") == ["run[1]/a2.csv", "run[1]/a[2].csv"]
    assert listed(tmp_path, base.name, ["run1"], literal=True) == [f"{base.name}/run1/b.csv"]


def test_links_are_followed_but_not_in_circles(tmp_path):
    make(tmp_path, ["d/a", "elsewhere/b"])
    for name, target in {"e": "../elsewhere", "up": ".", "gone": "x", "self": "self"}.items():
        (tmp_path / "d" / name).symlink_to(target)
    os.mkfifo(tmp_path / "d/pipe")
    assert listed(tmp_path, "d") == ["d/a", "d/e/b"]
    assert listed(tmp_path, "*/self/*") == []


def test_the_store_is_left_out_unless_it_is_asked_for(tmp_path):
    make(tmp_path, ["a.csv", ".stepwell/runs/b.csv"])
    skip = [tmp_path / ".stepwell", tmp_path / "absent"]
    assert listed(tmp_path, "**/*.csv", skip=skip) == ["a.csv"]
    assert listed(tmp_path, ".stepwell/runs", skip=skip) == [".stepwell/runs/b.csv"]


def test_folders_that_cannot_match_are_never_opened(tmp_path, monkeypatch):
    make(tmp_path, ["a/sku/1.csv", "a/other/2.csv", "a/sku/deep/3.csv", "raw/sku/4.csv"])
    opened, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: opened.append(path) or scandir(path))
    assert listed(tmp_path, "*/sku/*.csv", exclude=["raw/**"]) == ["a/sku/1.csv"]
    assert opened == [str(tmp_path), str(tmp_path / "a/sku")]


def test_undecodable_names_sort_by_their_bytes(tmp_path):
    names = ["z", "é", "😀", os.fsdecode(b"\xff")]
    try:
        make(tmp_path, names)
    except OSError:
        pytest.skip("this file system takes only UTF-8")
    assert listed(tmp_path, "*") == names


def test_home_and_file_urls(tmp_path, monkeypatch):
    make(tmp_path, ["a b/x"])
    monkeypatch.setenv("HOME", str(tmp_path))
    for where in ("~/a b/*", f"{(tmp_path / 'a b').as_uri()}/*"):
        assert list_local(Pattern(where), tmp_path / "other") == [tmp_path / "a b/x"]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("absent", "no folder"),
        ("absent/*.csv", "no folder"),
        ("d/a.csv/*", "isn't a folder"),
        ("d/*/../x", "leads out"),
    ],
)
def test_mistakes(tmp_path, where, message):
    make(tmp_path, FILES)
    with pytest.raises(UsageError, match=message):
        listed(tmp_path, where)
