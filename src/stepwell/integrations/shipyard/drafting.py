"""From one task of a job file to its step."""

import re
from collections.abc import Iterator
from urllib.parse import quote, unquote

from stepwell.authoring.data import File
from stepwell.authoring.template import variables_named
from stepwell.integrations.shipyard import factories, schema, transfers
from stepwell.integrations.shipyard.containers import add_container
from stepwell.integrations.shipyard.drafts import Draft, Setup
from stepwell.integrations.shipyard.reading import Place, refuse
from stepwell.integrations.shipyard.recipe import (
    CONTAINER_ROOT,
    VARIABLE,
    Blob,
    Circumstances,
    Input,
    Recipe,
    is_within,
)
from stepwell.model.secrecy import declare_secrets, is_secret
from stepwell.model.urls import CLOUD_OF_SCHEME, is_url, scheme_of, without_credentials

_WALL_TIME = re.compile(r"(?:(\d+)\.)?(\d+):([0-5]?\d):([0-5]?\d(?:\.\d+)?)")
_WITHOUT_END = 1_000_000
_SECRET = re.compile(
    r"""(?i)\b(?:sig|signature|AccountKey)=([^&;\s'"]{16,})|://[^\s/:@]+:([^\s/@]+)@"""
)


def draft_of(
    job: schema.Job, job_place: Place, task: schema.MergeTask, place: Place, setup: Setup
) -> Draft:
    if not task.command.strip() and not task.docker_image:
        raise place.mistake("the task has nothing to run", "Give it a `command`.")
    if "\0" in task.command:
        raise (place / "command").mistake("the command holds a null character", "Remove it.")
    recipe = Recipe(job_id=job.id, task_id=task.id, command=task.command.strip())
    given = Circumstances(name=task.id)
    draft = Draft(job, job_place, task, place, setup.target(job), recipe, given)
    _add_variables(draft)
    add_container(draft, setup)
    _guard_secrets(draft)
    _add_limits(draft)
    _add_resource_files(draft)
    _add_transfers(draft, setup)
    if isinstance(task, schema.Task) and task.task_factory:
        _add_factory(draft, task.task_factory, setup)
    if not (given.image and draft.in_container):
        given.inherited += variables_named(task.command)
    own = (name for name in given.inherited if not name.startswith("AZ_BATCH_"))
    given.inherited = sorted({*own} - given.variables.keys())
    return draft


def _add_variables(draft: Draft) -> None:
    for spec, place in ((draft.job, draft.job_place), (draft.task, draft.place)):
        for name, value in spec.environment_variables.items():
            if not name or "=" in name or "\0" in name + value:
                hint = "Write each as NAME: value."
                raise (place / "environment_variables").mistake(f"{name!r} can't be set", hint)
            draft.given.variables[name] = value


def _guard_secrets(draft: Draft) -> None:
    holders = [(draft.place / "command", "the command", _secrets_in(draft.task.command))]
    for name, value in draft.given.variables.items():
        place = draft.place if name in draft.task.environment_variables else draft.job_place
        secrets = [value] if is_secret(name, value) else _secrets_in(value)
        holders.append((place / "environment_variables" / name, name, secrets))
    for place, holder, secrets in holders:
        if secrets and draft.is_sent:
            raise place.mistake(
                f"{holder} holds a secret, which would pass through the store to its target",
                "Give it to the target as a variable, under `env` in stepwell.yaml.",
            )
        _hide(secrets, place)


def _secrets_in(text: str) -> list[str]:
    """Signatures, account keys and URLs' passwords, as they are written and as they are meant."""
    found = (secret for match in _SECRET.findall(text) for secret in match if secret[:1] not in "$")
    return [spelling for secret in found for spelling in (secret, unquote(secret))]


def _hide(secrets: list[str], place: Place) -> None:
    if secrets:
        declare_secrets(secrets, [place.where.rpartition(":")[0]])


def _add_limits(draft: Draft) -> None:
    if retries := draft.setting("max_task_retries")[0]:
        draft.options["retries"] = _WITHOUT_END if retries == -1 else retries
    limit, place = draft.setting("max_wall_time")
    if limit is not None:
        found = _WALL_TIME.fullmatch(limit)
        parts = [float(part or 0) for part in found.groups()] if found else []
        if not any(parts):
            hint = "Write it as HH:mm:ss or d.HH:mm:ss, such as 02:00:00."
            raise place.mistake(f"'max_wall_time' can't be '{limit}'", hint)
        days, hours, minutes, seconds = parts
        draft.options["timeout"] = ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    actions = [action for spec in (draft.job, draft.task) for action in _dependency_actions(spec)]
    draft.satisfies = actions[-1:] == ["satisfy"]


def _dependency_actions(spec: schema.Shared) -> Iterator[str]:
    if default := spec.exit_conditions and spec.exit_conditions.default:
        levels = filter(None, (default, default.exit_options))
        yield from (each.dependency_action for each in levels if each.dependency_action)


def _add_resource_files(draft: Draft) -> None:
    for number, file in enumerate(draft.task.resource_files):
        place, url = draft.place / "resource_files" / number, file.blob_source
        if scheme_of(url) not in ("http", "https", "file", *CLOUD_OF_SCHEME):
            message = f"'blob_source' can't be '{without_credentials(url)}'"
            raise (place / "blob_source").mistake(message, "Give the file's URL.")
        if not re.fullmatch(r"(0o?)?[0-7]{3,4}", file.file_mode):
            message = f"'file_mode' can't be '{file.file_mode}'"
            raise (place / "file_mode").mistake(message, "Write it in octal, such as '0750'.")
        _hide(_secrets_in(url) or [url] * (url != without_credentials(url)), place)
        argument = _free_name(draft, f"resource_files[{file.file_path}]")
        mode = int(file.file_mode, 8)
        wanted = Input(argument=argument, local_path=file.file_path, rename=True, mode=mode)
        _add_input(draft, wanted, File(url), place / "file_path")


def _add_transfers(draft: Draft, setup: Setup) -> None:
    for spec, place in ((draft.job, draft.job_place), (draft.task, draft.place)):
        data, place = spec.input_data or schema.InputData(), place / "input_data"
        for number, blobs in enumerate(data.azure_storage):
            at = place / "azure_storage" / number
            argument = _free_name(draft, f"input_data[{blobs.remote_path}]")
            wanted, source = transfers.download(blobs, argument, setup.accounts, at)
            _add_input(draft, wanted, source, at / "local_path")
        for number, files in enumerate(data.azure_batch):
            at = place / "azure_batch" / number
            wanted = Input(
                argument=_free_name(draft, f"input_data[{files.task_id}]"),
                local_path=files.destination,
                matching=transfers.filter_of(files.include, files.exclude),
            )
            _add_input(draft, wanted, (files, at), at / "destination")
    for number, upload in enumerate((draft.task.output_data or schema.OutputData()).azure_storage):
        at = draft.place / "output_data" / "azure_storage" / number
        draft.recipe.outputs.append(output := transfers.upload(upload, setup.accounts, at))
        _resolved(draft, output.local_path, at / "local_path")
        if draft.is_elsewhere and not is_url(output.container):
            why = f"it is a folder here, which a {draft.target.backend} target can't reach"
            refuse([(at / "storage_account_settings", why)])


def _free_name(draft: Draft, name: str) -> str:
    while name in draft.arguments:
        name += "'"
    return name


def _resolved(draft: Draft, path: str, place: Place) -> str:
    if unknown := VARIABLE.search(resolved := draft.resolved(path)):
        hint = "A path can name the task's `environment_variables`, its ids and its folders."
        raise place.mistake(f"{unknown[0]} isn't set for this task", hint)
    return resolved


def _add_input(draft: Draft, wanted: Input, value: object, place: Place) -> None:
    if not is_within(_resolved(draft, wanted.local_path, place), CONTAINER_ROOT):
        raise place.mistake(
            f"'{place.keys[-1]}' leads outside the task's folders: {wanted.local_path}",
            "Give a relative path, or one under $AZ_BATCH_NODE_SHARED_DIR.",
        )
    draft.recipe.inputs.append(wanted)
    draft.arguments[wanted.argument] = value


def _add_factory(draft: Draft, factory: schema.Factory, setup: Setup) -> None:
    place, command, recipe = draft.place / "task_factory", draft.place / "command", draft.recipe
    if draft.task.id:
        raise (draft.place / "id").mistake("a factory's tasks are numbered", "Take the `id` out.")
    kind = factories.only_key(factory, place, "autogenerated_task_id")
    recipe.is_template, draft.given.is_repeated = kind != "repeat", kind == "repeat"
    template = factories.checked_template(recipe.command if recipe.is_template else "", command)
    if factory.file is None:
        draft.items = factories.items_of(factory, template, draft.place)
        return
    blobs, at = factory.file.azure_storage, place / "file" / "azure_storage"
    draft.items = transfers.factory_source(blobs, setup.accounts, at)
    container = blobs.remote_path.lstrip("/").partition("/")[0]
    recipe.blob = Blob(container=container, task_filepath=factory.file.task_filepath)
    factories.filled(template, command, (), recipe.blob.placeholders("folder/some name.txt"))
    if any(field.startswith("{url") for field in template.fields):
        recipe.blob.url = _web_address(draft.items.container)


def _web_address(container: str) -> str:
    if not is_url(container):
        return f"file://{quote(container)}"
    if CLOUD_OF_SCHEME[scheme_of(container)] != "az":
        return without_credentials(container)
    from stepwell.filesystems.remote import Remote

    return Remote().identity(container).rstrip("/")
