import pytest

from stepwell.model.urls import is_url, last_part, without_credentials


def test_a_url_needs_a_scheme_at_its_start():
    assert all(map(is_url, ["s3://b", "HTTPS://h/x", "file:///x"]))
    assert not any(map(is_url, ["data/x.csv", "a/s3://b", "c:/x", "://x", ""]))


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("https://me:pw@host/a.csv", "https://host/a.csv"),
        ("https://token@host/a.csv", "https://host/a.csv"),
        ("https://me:p@ss@host/a.csv", "https://host/a.csv"),
        ("https://me:p/s#s@host/a.csv", "https://host/a.csv"),
        ("https://me:123@host/a.csv", "https://host/a.csv"),
        ("postgresql+psycopg://me:pw@db:5432/x", "postgresql+psycopg://db:5432/x"),
        ("s3://AKIA:1/b+c@bucket/key", "s3://bucket/key"),
        ("https://a.blob.core.windows.net/c/k?sv=1&se=2&sp=r&sig=x%3D", "https://a.blob.core.windows.net/c/k"),
        ("az://c/my file?sv=1&sig=x", "az://c/my file"),
        ("https://h/k?X-Amz-Date=1&versionId=7&X-Amz-Signature=f", "https://h/k?versionId=7"),
        ("https://h/k?Expires=1&AWSAccessKeyId=A&Signature=f", "https://h/k"),
        ("https://h/k?year=2024&access_token=t#top", "https://h/k?year=2024#top"),
        ("no 'https://a:b@h/x?token=1', nor s3://k:s@b/y", "no 'https://h/x', nor s3://b/y"),
        ("from s3://b/k to https://h/x?api_key=1 now", "from s3://b/k to https://h/x now"),
    ],
)  # fmt: skip
def test_credentials_are_dropped(text, clean):
    assert without_credentials(text) == clean


@pytest.mark.parametrize(
    "text",
    [
        "abfss://container@account.dfs.core.windows.net/a@b.csv",
        "https://host:8443/users/me@example.org",
        "http://[::1]:9000/a@b",
        "https://h/data?st=ohio&key=sales&tokenizer=bpe",
        "s3://bucket/what?token=1#2",
        "s3://bucket/a:b@c",
        "write to me@example.org?",
    ],
)
def test_what_names_the_data_is_kept(text):
    assert without_credentials(text) == text


@pytest.mark.parametrize(
    ("where", "name"),
    [
        ("data/a b.csv", "a b.csv"),
        ("data/images/", "images"),
        ("s3://b/d/50%25 #1?.csv", "50%25 #1?.csv"),
        ("az://c/d/", "d"),
        ("s3://id:secret@bucket", "bucket"),
        ("https://h/d/a%20b.csv?next=x/y#z", "a b.csv"),
        ("https://h/..%2F..%2Fx", "..%2F..%2Fx"),
        ("https://me:pw@h", "h"),
    ],
)
def test_last_part(where, name):
    assert last_part(where) == name
