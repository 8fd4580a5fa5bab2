"""AWS settings and credentials, from the environment and from ~/.aws."""

import configparser
import json
import os
import shlex
import subprocess
from datetime import UTC, datetime, timedelta
from functools import partial
from importlib import import_module

from stepwell.filesystems.clouds.cloud import Credential, Login, checked_secret, setting
from stepwell.model.errors import StorageError


class Profile:
    """The active profile. It is empty if there is none."""

    def __init__(self) -> None:
        chosen = setting("AWS_PROFILE", "AWS_DEFAULT_PROFILE")
        self.name = chosen or "default"
        config_file = setting("AWS_CONFIG_FILE") or "~/.aws/config"
        keys_file = setting("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials"
        config, keys = _sections(config_file), _sections(keys_file)
        parts = [
            config.get("default") if self.name == "default" else None,
            config.get(f"profile {self.name}"),
            keys.get(self.name),
        ]
        if chosen and all(part is None for part in parts):
            raise StorageError(
                f"There is no AWS profile {chosen!r} in {config_file} or {keys_file}.",
                "Correct AWS_PROFILE, or run `aws configure --profile` with that name.",
            )
        self._values = {name: value for part in parts for name, value in (part or {}).items()}
        service = config.get(f"services {self.get('services')}", {})
        # Settings for S3 alone are indented under `s3 =`, and beat the general ones.
        for line in f"{self.get('s3')}\n{service.get('s3', '')}".splitlines():
            name, _, value = line.partition("=")
            self._values[name.strip()] = value.strip()

    def get(self, name: str) -> str:
        return self._values.get(name, "")

    def login(self) -> Login | None:
        """None leaves the machine's own role: an instance's, a container's or a pod's."""
        if key_id := setting("AWS_ACCESS_KEY_ID"):
            secret, token = setting("AWS_SECRET_ACCESS_KEY"), setting("AWS_SESSION_TOKEN")
            return Login(partial(credential, key_id, secret, token))
        if any(map(self.get, ("role_arn", "sso_session", "sso_start_url", "login_session"))):
            return Login(self._ask_botocore)
        if key_id := self.get("aws_access_key_id"):
            secret, token = self.get("aws_secret_access_key"), self.get("aws_session_token")
            return Login(partial(credential, key_id, secret, token))
        return Login(self._ask_process) if self.get("credential_process") else None

    def _ask_process(self) -> Credential:
        try:
            command = shlex.split(self.get("credential_process"))
            output = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout
            answer = json.loads(output)
            expiry = answer.get("Expiration")
            return credential(
                answer["AccessKeyId"],
                answer["SecretAccessKey"],
                answer.get("SessionToken"),
                datetime.fromisoformat(expiry).astimezone(UTC) if expiry else None,
            )
        except (OSError, subprocess.SubprocessError, ValueError, KeyError, AttributeError):
            # Its command line and its output may both hold secrets.
            raise StorageError(
                f"The credential_process of the AWS profile {self.name!r} gave no credentials.",
                "Run that command by hand to see why.",
            ) from None

    def _ask_botocore(self) -> Credential:
        try:
            sessions = import_module("botocore.session")
        except ImportError:
            raise StorageError(
                f"The AWS profile {self.name!r} signs in or assumes a role, which needs boto3.",
                'Run `pip install boto3`, or `eval "$(aws configure export-credentials'
                ' --format env)"`.',
            ) from None
        try:
            keys = sessions.Session(profile=self.name).get_credentials().get_frozen_credentials()
        except Exception as error:
            reason = " ".join(str(error).split())
            raise StorageError(
                f"The AWS profile {self.name!r} gave no credentials: {reason}",
                "If it uses single sign-on, run `aws sso login`.",
            ) from None
        # botocore renews keys that have less than ten minutes left.
        expires_at = datetime.now(UTC) + timedelta(minutes=10)
        return credential(keys.access_key, keys.secret_key, keys.token, expires_at)


def credential(
    key_id: str, secret: str, token: str | None = None, expires_at: datetime | None = None
) -> Credential:
    if not secret:
        raise StorageError(
            "There is an AWS access key id, but no secret key to go with it.",
            "Set AWS_SECRET_ACCESS_KEY, or aws_secret_access_key in the profile.",
        )
    return {
        "access_key_id": checked_secret(key_id, "AWS access key id"),
        "secret_access_key": secret,
        "token": checked_secret(token, "AWS session token") if token else None,
        "expires_at": expires_at,
    }


def _sections(path: str) -> dict[str, dict[str, str]]:
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(os.path.expanduser(path), encoding="utf-8-sig")
    except (configparser.Error, UnicodeDecodeError):
        # The parser's message quotes the line, which may be a secret.
        raise StorageError(
            f"{path} isn't a valid AWS settings file.",
            "It needs UTF-8, [sections], and lines of `name = value`.",
        ) from None
    return {" ".join(name.replace('"', "").split()): dict(parser[name]) for name in parser}
