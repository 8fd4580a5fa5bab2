import random
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase

import pytest

from stepwell.filesystems.clouds.azure import Azure
from stepwell.filesystems.clouds.s3 import S3
from stepwell.filesystems.patterns import Pattern, list_local
from stepwell.filesystems.remote import Remote
from stepwell.model.errors import StorageError


@pytest.fixture(params=["own requests", "through obstore"])
def either_way(request, bucket, monkeypatch):
    """The second way serves GCS and machine roles on AWS."""
    if request.param == "through obstore":
        for cloud in (S3, Azure):
            monkeypatch.setattr(cloud, "lister", None)


def load(bucket, keys):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(bucket.put, keys))


def listed(bucket, where, *filters, remote=None):
    files = (remote or Remote()).list(Pattern(f"{bucket.url}/{where}", *filters))
    return [file.url.removeprefix(f"{bucket.url}/") for file in files]


def test_the_server_returns_only_what_matches(bucket):
    parts = [f"bulk/part-{number:04}" for number in range(1100)]
    skus = [f"shops/{shop}/sku/{number}.csv" for shop in "abc" for number in range(2)]
    others = [f"shops/{shop}/raw/{number}.csv" for shop in "abc" for number in range(20)]
    load(bucket, parts + skus + others)
    for where, filters, expected, keys, requests in [
        ("bulk/part-050*", [], parts[500:510], 10, 1),
        (
            "bulk",
            [["part-050*", "part-0505*", "part-090?"]],
            parts[500:510] + parts[900:910],
            20,
            2,
        ),
        ("bulk/part-*", [["part-050*", "**/other"]], parts[500:510], 10, 1),
        ("shops/*/sku/*.csv", [], skus, 3 + 6, 4),
        ("", [["shops/*/sku/*.csv"]], skus, 3 + 6, 4),
        ("shops/**/*.csv", [[], ["*/raw/**"]], skus, 3 + 6 + 6, 7),
        ("shops/**/sku/*", [], skus, 66, 1),
        ("bulk/absent*", [], [], 0, 1),
        ("bulk/\udcff*", [], [], 0, 0),
        ("bulk", [], parts, 1100, None),
    ]:
        bucket.proxy.requests.clear()
        assert listed(bucket, where, *filters) == expected
        assert bucket.proxy.keys_returned == keys, where
        assert requests in (None, len(bucket.proxy.requests)), where


def test_a_name_filter_on_a_glob_is_sent_to_the_server_too(bucket):
    load(bucket, [f"bulk/part-{number:02}" for number in range(30)])
    assert len(listed(bucket, "bulk/*", ["part-1*"])) == bucket.proxy.keys_returned == 10


def test_folder_markers_are_not_files(bucket, either_way):
    for key in ("d/", "d/sub/", "d/empty"):
        bucket.put(key, b"")
    bucket.put("d/other/x")
    if bucket.url.startswith("az"):
        marker = {"x-ms-meta-hdi_isfolder": "true"}
        bucket.server.request("PUT", f"{bucket.name}/d/other", headers=marker)
    assert listed(bucket, "") == listed(bucket, "d") == ["d/empty", "d/other/x"]
    assert listed(bucket, "d/*") == ["d/empty"]
    assert Remote().stat(f"{bucket.url}/d/other") is None


@pytest.mark.slow
@pytest.mark.parametrize("key", ["d/../../out", "d//x", "d/./x"])
def test_a_key_that_is_no_path_is_reported_if_it_matches(azure_bucket, key):
    load(azure_bucket, [key, "d/good.csv"])
    with pytest.raises(StorageError, match="can't be a file's path") as caught:
        listed(azure_bucket, "d")
    assert key in caught.value.message
    assert listed(azure_bucket, "d/**/*.csv") == ["d/good.csv"]
    with pytest.raises(StorageError, match="can't be a file's path"):
        Remote().stat(f"{azure_bucket.url}/{key}")


def plainly_matches(glob, path):
    if not glob or not path:
        return not glob and not path
    if glob[0] == "**":
        return any(plainly_matches(glob[1:] or ["*"], path[skip:]) for skip in range(len(path)))
    return fnmatchcase(path[0], glob[0]) and plainly_matches(glob[1:], path[1:])


def test_a_bucket_lists_like_a_folder(bucket, either_way, tmp_path):
    rng = random.Random(7)
    folders = ["a", "a b", "a-b", "ab", ".h", "é", "B"]
    names = ["a.csv", "a0", "a0.csv", "b.txt", ".x.csv", "Z.csv", "я.csv", "😀", "ｚ", "50%#"]
    parts = ["*", "*", "**", "**", "a*", "a", "a?b", "?", "[aB]*", "[!a]*", ".*", "é"]
    endings = ["*", "**", "*.csv", "a*", "a0*", "?.*", "[a-c]*", ".*", "50%*", "*0"]
    keys = {
        "/".join([*rng.choices(folders, k=rng.randrange(4)), rng.choice(names)]) for _ in range(90)
    }
    keys |= {f"{first}/{second}/a0" for first in "aé" for second in "aé"}
    load(bucket, keys)
    for key in keys:
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / key).touch()

    def glob():
        return "/".join([*rng.choices(parts, k=rng.randrange(3)), rng.choice(endings)])

    def local(*arguments):
        paths = list_local(Pattern(*arguments), tmp_path)
        return [str(path.relative_to(tmp_path)) for path in paths]

    remote, matched = Remote(), 0
    for _ in range(50):
        where = glob()
        expected = sorted(key for key in keys if plainly_matches(where.split("/"), key.split("/")))
        assert local(where) == listed(bucket, where, remote=remote) == expected, where
        filtered = rng.choice(["", "a", where]), [glob(), glob()], [glob()]
        assert local(*filtered) == listed(bucket, *filtered, remote=remote), filtered
        matched += bool(expected)
    assert matched > 30
