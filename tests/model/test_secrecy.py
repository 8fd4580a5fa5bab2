import json

import pytest

from stepwell.model.secrecy import redact, secret_values


@pytest.mark.parametrize("secret", ["hunter2", 'hun"ter2', "hun\\ter2", "two\nlines", "geheim-ß"])
@pytest.mark.parametrize("quote", [str, repr, lambda text: json.dumps(text, ensure_ascii=False)])
def test_a_secret_is_blanked_however_it_is_quoted(monkeypatch, secret, quote):
    monkeypatch.setenv("DB_PASSWORD", secret)
    assert redact(quote(secret), secret_values()).strip("'\"") == "***"
