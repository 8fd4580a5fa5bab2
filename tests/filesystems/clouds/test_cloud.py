from datetime import UTC, datetime, timedelta
from itertools import count
from types import SimpleNamespace

import pytest

from stepwell.filesystems.clouds import cloud
from stepwell.filesystems.transfers import RequestError
from stepwell.model.errors import StorageError


def test_a_login_is_renewed_when_it_fails_or_nears_its_end(monkeypatch):
    monkeypatch.setattr(cloud, "time", SimpleNamespace(monotonic=count(step=10).__next__))
    minutes = iter([None, 1, 60])

    def fetch():
        if (left := next(minutes)) is None:
            raise StorageError("not now")
        return {"token": left, "expires_at": datetime.now(UTC) + timedelta(minutes=left)}

    login = cloud.CredentialCache(fetch)
    with pytest.raises(StorageError):
        login()
    assert [login()["token"] for _ in range(3)] == [1, 60, 60]


@pytest.mark.parametrize("body", [b"", b"<html></html>", b"<ListBucketResult><Contents>"])
def test_another_page_does_not_pass_for_an_empty_listing(body):
    with pytest.raises(RequestError):
        cloud.parse_listing(body, "ListBucketResult")
