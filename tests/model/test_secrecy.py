import dataclasses
import json
import re
from types import SimpleNamespace

import pytest

from stepwell.model.credentials import secrets_in_value
from stepwell.model.secrecy import redact, secret_values


@pytest.mark.parametrize("secret", ["hunter2", 'hun"ter2', "hun\\ter2", "two\nlines", "geheim-ß"])
@pytest.mark.parametrize("quote", [str, repr, lambda text: json.dumps(text, ensure_ascii=False)])
def test_a_secret_is_blanked_however_it_is_quoted(monkeypatch, secret, quote):
    monkeypatch.setenv("DB_PASSWORD", secret)
    assert redact(quote(secret), secret_values()).strip("'\"") == "***"


@pytest.mark.parametrize(
    "text",
    [
        "postgres://me:S@db/x",
        "https://S@github.com/a/b.git",
        "GET https://host/a?page=2&access_token=S&x=1",
        "{'db': {'host': 'h', 'password': 'S'}}",
        '{"apiKey":"S"}',
        r'"{\"client_secret\": \"S\"}"',
        "Namespace(lr=0.1, hf_token='S')",
        "host=h password=S dbname=x",
        "Server=h;Pwd=S;",
        "  aws_secret_access_key: S\n",
        "Authorization: Bearer S",
        "+ mysql --password S -u me",
        "Command '['login', '--api-key', 'S']' failed",
        'API_KEY: str = "S"',
        'os.getenv("DB_PASSWORD", "S")',
        'İİ os.environ["OPENAI_KEY"] = "S"',
    ],
)
def test_text_marks_its_own_secrets(text):
    filled = re.sub(r"\bS\b", "x9Tq4-Lm2", text)
    assert redact(filled, []) == re.sub(r"(me:)?\bS\b", "***", text)


@pytest.mark.parametrize(
    "text",
    [
        "tokenizer='bert-base', pad_token='<pad>', eos_token='endoftext', max_tokens=100000",
        "{'key': 'customer_id', 'sort_key': 'A1B2C3D4', 'Key': 'data/2025/part-0.parquet'}",
        "token: running, tokens: 1234567, first pass: finished, author: J.Smith1",
        "connect(password=password, token=args.token, api_key=os.environ['KEY'])",
        "def login(password: str, secret: str | None = None):",
        "if password == expected1:",
        "password: ${DB_PASSWORD}\npassword_file: /run/secrets/db\nsecret_name: prod-db-1",
        "ssh://git@github.com/a abfs://box@account/a http://host:8080/a@b?page=2",
        "KeyError: 'feature_12a'",
        "columns = ['password', 'username']",
    ],
)
def test_other_text_stays(text):
    assert redact(text, []) == text


@pytest.mark.parametrize("name", ["token", "db_pass", "openai_key", "apiKey", "hf_token"])
def test_a_made_up_secret_counts_by_its_name(name):
    assert [each.value for each in secrets_in_value(name, "my-own-71")] == ["my-own-71"]


def test_secrets_are_found_in_settings_objects():
    @dataclasses.dataclass(slots=True)
    class Login:
        user: str
        passphrase: str

    settings = SimpleNamespace(
        logins=[Login("someone", "open sesame")],
        secrets={"openai": "sk-a1b2c3d4", "region": "eu-west-1"},
        nested={"url": "db://me:p%40ssword1@host", "pin": {"password": 123456}},
    )
    settings.loop = settings
    found = {each.value for each in secrets_in_value("config", settings)}
    assert found >= {"open sesame", "sk-a1b2c3d4", "p@ssword1", "123456"}
    assert found.isdisjoint({"someone", "eu-west-1"})
