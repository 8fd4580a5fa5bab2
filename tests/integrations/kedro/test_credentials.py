import pytest

from stepwell.integrations.kedro import catalog
from stepwell.model import secrecy
from stepwell.model.errors import UsageError


@pytest.fixture(autouse=True)
def nothing_declared(monkeypatch):
    monkeypatch.setattr(secrecy, "_declared_values", {})
    monkeypatch.setattr(secrecy, "_declared_paths", set())


def blanked(text):
    return secrecy.redact(text, secrecy.secret_values())


def test_all_is_secret_in_credentials_but_where_and_as_whom():
    catalog.declare_credentials(
        {
            "db": {"con": "postgresql://analyst:hunter22@db/sales", "username": "analyst"},
            "s3": {"key": "AKIAXXXX", "client_kwargs": {"endpoint_url": "http://minio:9000"}},
            "api": ["someone", "opensesame"],
            "user": {"auth_type": "default", "unusual": "also-hidden"},
        }
    )
    assert blanked("hunter22 AKIAXXXX opensesame also-hidden") == "*** *** *** ***"
    assert blanked("analyst http://minio:9000 default") == "analyst http://minio:9000 default"


def test_secrets_that_are_written_out_in_an_entry_are_found():
    headers = {"Authorization": "Bearer abcdef", "Accept": "application/json"}
    entry = {"key": "a_table", "load_args": {"headers": headers}, "url": "ftp://me:hunter22@host"}
    catalog.declare_written(entry)
    assert blanked("Bearer abcdef hunter22 application/json a_table") == (
        "*** *** application/json a_table"
    )
    assert all(catalog.may_hold_secret(*each) for each in entry.items())
    assert not catalog.may_hold_secret("load_args", {"sep": ",", "author": "me"})


def test_the_files_of_every_environment_are_withheld(tmp_path):
    class Loader:
        config_patterns = {"credentials": ["vault*"]}  # noqa: RUF012

    secret = ["local/credentials.yml", "prod/db/credentials_db.yaml", "base/vault.yml"]
    for name in (*secret, "base/catalog.yml"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    catalog.declare_credential_files([tmp_path], Loader())
    assert all(secrecy.holds_secrets(tmp_path / name) for name in secret)
    assert not secrecy.holds_secrets(tmp_path / "base/catalog.yml")


def test_a_broken_variable_is_not_quoted(monkeypatch):
    monkeypatch.setenv(catalog.CREDENTIALS_VARIABLE, "{db: {password: hunter22")
    with pytest.raises(UsageError, match="isn't a YAML mapping") as caught:
        catalog.JobCredentials({})
    assert "hunter22" not in str(caught.value) and caught.value.__context__ is None
