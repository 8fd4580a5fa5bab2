"""The token exchange of public registries, which the tests' real registry has no server for."""

import pytest
from servers.proxy import LoopbackServer, QuietHandler

from stepwell.backends.image_registry import RegistryLogin, registry_digest
from stepwell.backends.images import parse_reference

DIGEST = "sha256:" + "a" * 64


class TokenRegistry(QuietHandler):
    def do_HEAD(self):
        if self.headers["Authorization"] == "Bearer granted":
            self.answer(200, {"Docker-Content-Digest": DIGEST})
        else:
            challenge = f'Bearer realm="http://{self.headers["Host"]}/token",service="tests"'
            self.answer(401, {"WWW-Authenticate": challenge})

    def do_GET(self):
        is_known = self.headers["Authorization"] == "Basic bWU6cmlnaHQ="
        is_known &= self.path.endswith("scope=repository%3Ateam%2Ftrain%3Apull")
        self.answer(200 if is_known else 401, {}, b'{"token": "granted"}')


@pytest.mark.parametrize(("passwords", "found"), [(["wrong", "right"], DIGEST), (["wrong"], None)])
def test_each_login_is_tried_for_a_token(no_cloud, passwords, found):
    with LoopbackServer(TokenRegistry) as server:
        image = parse_reference(f"{server.url.removeprefix('http://')}/team/train:7")
        assert registry_digest(image, [RegistryLogin("me", each) for each in passwords]) == found


class RedirectingRegistry(QuietHandler):
    def do_GET(self):
        if not self.path.startswith("/mirror"):
            self.answer(307, {"Location": f"/mirror{self.path}"})
        else:
            is_wanted = "image.index" in self.headers.get("Accept", "")
            self.answer(200 if is_wanted else 404, {"Docker-Content-Digest": DIGEST})

    do_HEAD = do_GET


def test_a_registry_that_redirects_is_still_asked_for_an_index(no_cloud):
    with LoopbackServer(RedirectingRegistry) as server:
        image = parse_reference(f"{server.url.removeprefix('http://')}/team/train:7")
        assert registry_digest(image, []) == DIGEST
