import json

import pytest

pytestmark = pytest.mark.slow


def test_no_secret_is_mirrored(project, tracked):
    project.write(".env", "SERVICE_TOKEN=planted-file\n")
    project.pipeline("""
        @sw.step
        def skips(api_key):
            sw.log_metric("used", api_key)
            raise sw.Skip(Path(".env").read_text().partition("=")[2])

        @sw.step
        def fails(db):
            raise ConnectionError(db["url"])

        @sw.pipeline
        def main(api_key: str, db: dict):
            return skips(api_key), fails(db)
    """)
    given = "-p", "api_key=planted-key", "-p", "db={'url': 'db://me:planted-url@host/a'}"
    run = project.run(
        *given, "--experiment", tracked.experiment, "--label", "password=planted-label", code=1
    )
    runs = tracked.runs()
    assert runs[run["id"]]["params"] == {"api_key": "***", "db.url": "db://***@host/a"}
    assert runs["fails"]["tags"]["stepwell.error"] == "ConnectionError: db://***@host/a"
    assert "planted" not in json.dumps(runs)
