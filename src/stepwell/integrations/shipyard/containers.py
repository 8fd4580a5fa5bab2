"""A task's image, run options and volumes, and whether its target can provide them."""

import os
import re
from collections.abc import Iterator

from stepwell.backends.images import parse_reference
from stepwell.filesystems.locate import local_path
from stepwell.integrations.shipyard.drafts import Draft, Setup
from stepwell.integrations.shipyard.reading import Place, refuse
from stepwell.integrations.shipyard.recipe import CONTAINER_ROOT, VARIABLE, Mount, is_within
from stepwell.integrations.shipyard.transfers import split_words
from stepwell.model.errors import UsageError
from stepwell.model.names import suggest

_OWN_OPTIONS = ("--detach", "-d", "--restart")
_FOR_CONTAINERS = (
    *("additional_docker_run_options", "default_working_dir", "entrypoint"),
    *("labels", "ports", "shm_size"),
)


def add_container(draft: Draft, setup: Setup) -> None:
    task, place, target = draft.task, draft.place, draft.target
    if task.docker_image:
        try:
            parse_reference(task.docker_image)
        except UsageError as error:
            raise (place / "docker_image").mistake(error.message, error.hint) from None
        draft.given.image = task.docker_image
    draft.given.gpus = _gpus(draft)
    mounts = list(_volumes(draft, setup))
    draft.recipe.mounts = [mount for mount, _ in mounts]
    if task.entrypoint is not None and task.docker_image:
        draft.recipe.entrypoint = split_words(task.entrypoint, place / "entrypoint")
    if draft.in_container:
        _add_run_options(draft)
        return
    objections = [(at, why) for mount, at in mounts if (why := _unmountable(mount, draft))]
    if not task.docker_image:
        given = (draft.setting(key) for key in _FOR_CONTAINERS)
        setup.without_container += (at for value, at in given if value)
    elif not draft.is_elsewhere:
        why = f"a {target.backend} target can't start an image; route the job to another"
        objections.append((place / "docker_image", why))
    else:
        objections += _needs_of_an_engine(draft)
    refuse(objections)


def _needs_of_an_engine(draft: Draft) -> Iterator[tuple[Place, str]]:
    why = f"a {draft.target.backend} target starts its containers in its own way; see its keys"
    for key in {*_FOR_CONTAINERS} - {"entrypoint"}:
        value, place = draft.setting(key)
        if value and value != "batch":
            yield place, why
    if draft.job.user_identity and draft.job.user_identity.specific_user:
        yield draft.job_place / "user_identity" / "specific_user", why
    if not draft.task.command and not draft.task.entrypoint:
        yield draft.place / "docker_image", f"{why}, so give the task a `command`"


def _unmountable(mount: Mount, draft: Draft) -> str:
    """A task outside a container can do without a volume that it doesn't name."""
    if draft.is_elsewhere:
        return f"a {draft.target.backend} target can't mount this machine's folders"
    inside = draft.resolved(mount.container_path)
    texts = [draft.task.command, *draft.given.variables.values()]
    is_named = any(re.search(rf"(?<![\w.]){re.escape(inside)}(?![\w.-])", text) for text in texts)
    if is_named and inside != mount.host_path and not is_within(inside, CONTAINER_ROOT):
        return f"a task without an image has no {inside}; use the volume's `host_path`"
    return ""


def _gpus(draft: Draft) -> int | None:
    for spec, place in ((draft.task, draft.place), (draft.job, draft.job_place)):
        wanted = str(spec.gpu if spec.gpus is None else spec.gpus).lower()
        if wanted in ("disable", "false"):
            return 0
        if wanted in ("all", "true"):
            return 1 << 10
        if wanted.isdecimal():
            return int(wanted)
        if "device=" in wanted:
            return wanted.count(",") + 1
        if wanted != "none":
            raise (place / "gpus").mistake(
                f"'gpus' can't be '{spec.gpus}'", "Give all, disable or 2."
            )
    return None


def _volumes(draft: Draft, setup: Setup) -> Iterator[tuple[Mount, Place]]:
    defined = setup.section.volumes
    named = {
        name: place / key
        for spec, place in ((draft.job, draft.job_place), (draft.task, draft.place))
        for key in ("data_volumes", "shared_data_volumes")
        for name in getattr(spec, key)
    }
    for name, place in named.items():
        if (volume := defined.get(name)) is None:
            known = f"{suggest(name, defined, 'volumes')} " if defined else ""
            raise place.mistake(
                f"stepwell.yaml doesn't define the volume '{name}'",
                f"{known}Add `shipyard: {{volumes: {{{name}: "
                "{host_path: PATH, container_path: PATH}}}` there.",
            )
        if host_path := draft.on_host(volume.host_path or ""):
            host_path = os.path.normpath(local_path(host_path, setup.settings.root))
        mount = Mount(
            host_path=host_path,
            container_path=volume.container_path,
            options=volume.bind_options or "",
        )
        if mount.is_read_only and mount.is_of_the_host and not os.path.exists(host_path):
            hint = "Correct its `host_path` in stepwell.yaml."
            raise place.mistake(f"the volume '{name}' is {host_path}, which isn't there", hint)
        yield mount, place


def _add_run_options(draft: Draft) -> None:
    task, job, recipe = draft.task, draft.job, draft.recipe
    recipe.starts_in_image = draft.setting("default_working_dir")[0] == "container"
    recipe.mounts_task_only = job.restrict_default_bind_mounts
    if job.user_identity and (user := job.user_identity.specific_user):
        recipe.user = f"{user.uid}:{user.gid}"
    size, place = draft.setting("shm_size")
    if size and not re.fullmatch(r"(?i)\d+[kmg]?b?", size):
        raise place.mistake(f"'shm_size' can't be '{size}'", "Write it like 256m or 2g.")
    draft.given.shm_size = size or ""
    recipe.run_options = [f"--label={label}" for label in task.labels]
    recipe.run_options += (f"--publish={port}" for port in task.ports)
    place = draft.place / "additional_docker_run_options"
    words = iter(split_words(" ".join(task.additional_docker_run_options), place))
    for word in words:
        option, equals, value = word.partition("=")
        if option in _OWN_OPTIONS:
            refuse([(place, f"it has {option}, and Stepwell starts and ends the container itself")])
        if option in ("-v", "--volume", "-e", "--env", "--name", "--entrypoint"):
            _add_option(draft, option, value if equals else next(words, ""))
        elif option != "--rm":
            recipe.run_options.append(word)
    named = (a or b for word in recipe.run_options for a, b in VARIABLE.findall(word))
    draft.given.inherited += [*named, *draft.target.env]


def _add_option(draft: Draft, option: str, value: str) -> None:
    if option in ("-v", "--volume"):
        fields = value.split(":")
        host_path, inside, options, *_ = [*[""] * (len(fields) == 1), *fields, ""]
        mount = Mount(host_path=draft.on_host(host_path), container_path=inside, options=options)
        draft.recipe.mounts.append(mount)
    elif option == "--entrypoint":
        draft.recipe.entrypoint = [value] if value else []
    elif option == "--name":
        return
    elif "=" in value and "$" not in value:
        name, _, text = value.partition("=")
        draft.given.variables[name] = text
    else:
        draft.recipe.run_options.append(f"--env={value}")
        draft.given.inherited += [value] * ("=" not in value)
