"""A secret counts like any other value, and never enters the store."""

from blake3 import blake3

PIPELINE = """
    TOKEN = os.environ["API_TOKEN"]
    HEADERS = {"Authorization": f"Bearer {TOKEN}"}
    UNNAMED = os.environ["WAREHOUSE"]

    @sw.step
    def at_import():
        return len(HEADERS["Authorization"] + UNNAMED)

    @sw.step(env=["API_TOKEN"])
    def in_step():
        print("using", os.environ["API_TOKEN"])
        return len(os.environ["WAREHOUSE"])

    @sw.step
    def as_argument(token, settings):
        return len(token)

    echo = sw.command('test -n "$API_TOKEN" && test -n {token}', name="in_command", cache=True)

    @sw.pipeline
    def main(token: str):
        return [at_import(), in_step(), as_argument(token, {"token": token}), echo(token)]
"""


def test_secrets_count_but_are_not_stored(project):
    project.pipeline(PIPELINE)
    secrets = []
    for version in "ab":
        env = {"API_TOKEN": f"hunter2-{version}", "WAREHOUSE": f"db://me:swordfish-{version}@db/x"}
        secrets += [*env.values(), f"swordfish-{version}"]
        report = project.run("-p", f"token={env['API_TOKEN']}", env=env)
        assert set(report.statuses.values()) == {"ran"}
    assert ("env", "API_TOKEN") in report.reasons("in_step")
    again = project.run("-p", f"token={env['API_TOKEN']}", env=env)
    assert set(again.statuses.values()) == {"reused"}
    quick = [blake3(each.encode()).hexdigest() for s in secrets for each in (s, f'"{s}"')]
    for path in (project.root / ".stepwell").rglob("*"):
        text = path.read_text(errors="replace") if path.is_file() else ""
        assert [each for each in (*secrets, *quick) if each in text + path.name] == [], path
