"""The objects that are sent to the cluster."""

import base64
import math
import os
from collections.abc import Mapping
from typing import Any

from stepwell.backends.images import parse_reference, under_init
from stepwell.backends.kubernetes import shapes
from stepwell.backends.kubernetes.shapes import Json
from stepwell.backends.kubernetes.target import KubernetesTarget
from stepwell.backends.protocol import INDEX_VARIABLE, UPLOAD_SECONDS, JobRequest
from stepwell.model.errors import UsageError

JOB_LABEL = "stepwell/job"
INDEX_KEY = "batch.kubernetes.io/job-completion-index"
CONTAINER = "step"

_KEPT_SECONDS = 24 * 3600  # for Jobs whose driver never comes back
# An autoscaler would otherwise end a long step to empty a node.
_STAY = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}
_OWN_JOB_KEYS = (
    *("completions", "completionMode", "backoffLimit", "backoffLimitPerIndex", "maxFailedIndexes"),
    *("podFailurePolicy", "podReplacementPolicy", "successPolicy", "selector", "manualSelector"),
)
_OPEN_JOB_KEYS = (
    *("template", "parallelism", "suspend", "managedBy"),
    *("activeDeadlineSeconds", "ttlSecondsAfterFinished"),
)


def job(target: KubernetesTarget, request: JobRequest) -> Json:
    labels = {**target.labels, "app.kubernetes.io/managed-by": "stepwell", JOB_LABEL: request.name}
    annotations = {**target.annotations, "stepwell/step": ascii(request.title)[1:-1]}
    spec = {
        "completionMode": "Indexed",
        "completions": request.count,
        "parallelism": request.count,
        # Each index gets one pod, whatever becomes of it and of the others.
        "backoffLimitPerIndex": 0,
        "podReplacementPolicy": "Failed",
        "ttlSecondsAfterFinished": _KEPT_SECONDS,
        "template": {
            "metadata": {"labels": labels, "annotations": _STAY | annotations},
            "spec": _pod_spec(target, request),
        },
    }
    metadata = {"name": request.name, "labels": labels, "annotations": annotations}
    made = {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}
    patched: Json = _merged(made, _as_job_patch(target.patch))
    if _essence(patched) != _essence(made):
        raise UsageError(
            "`patch` changes what Stepwell must decide: the Job's name, namespace, size or "
            "retries, or the step's image or command",
            "Use the keys `namespace`, `image`, `python` and `max_parallel`, and steps' `retries`.",
        )
    _add_shared_memory(pod_spec(patched))
    return patched


def secret(owner: Json, variables: Mapping[str, str]) -> Json:
    """It is named after its Job, and the cluster removes it with that."""
    name, uid = owner["metadata"]["name"], owner["metadata"]["uid"]
    owners = [{"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}]
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name, "labels": {JOB_LABEL: name}, "ownerReferences": owners},
        "immutable": True,
        "data": {k: base64.b64encode(os.fsencode(v)).decode() for k, v in variables.items()},
    }


def probe(target: KubernetesTarget, name: str, policy: str) -> Json:
    """A pod that does nothing, where the jobs would run, to learn what the tag means there."""
    template = job(target, JobRequest(name, [], image=target.image))["spec"]["template"]
    step = step_container(template["spec"])
    little = {"cpu": "100m", "memory": "64Mi"}
    container: Json = {
        **{key: step[key] for key in ("name", "image", "securityContext") if key in step},
        "imagePullPolicy": policy,
        "command": [target.python, "-V"],
        "resources": {"requests": {"cpu": "1m", "memory": "16Mi"}, "limits": little},
    }
    spec = {k: v for k, v in template["spec"].items() if k not in ("initContainers", "volumes")}
    spec |= {"containers": [container], "terminationGracePeriodSeconds": 0}
    metadata = template["metadata"] | {"name": name}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def pod_spec(manifest: Json) -> Json:
    spec: Json = manifest["spec"]["template"]["spec"]
    return spec


def step_container(spec: Json) -> Json:
    containers: list[Json] = spec["containers"]
    return next(each for each in containers if each.get("name") == CONTAINER)


def _pod_spec(target: KubernetesTarget, request: JobRequest) -> Json:
    volumes, mounts = shapes.volumes(target)
    whole_secrets, single_secrets = shapes.secrets(target)
    index = {"fieldRef": {"fieldPath": f"metadata.annotations['{INDEX_KEY}']"}}
    env = [
        *(shapes.from_secret(name, request.name, name) for name in request.env),
        *single_secrets,
        {"name": INDEX_VARIABLE, "valueFrom": index},
    ]
    is_bare_id = not parse_reference(request.image).name
    container = {
        "name": CONTAINER,
        "image": request.image,
        "imagePullPolicy": "Never" if is_bare_id else target.image_pull_policy or "IfNotPresent",
        "command": [target.python],
        # Kubernetes would fill in `$(NAME)`.
        "args": [argument.replace("$", "$$") for argument in under_init(request.arguments)],
        "env": list({variable["name"]: variable for variable in env}.values()),
        # The Job's own Secret also holds defaults, which later sources replace.
        "envFrom": [{"secretRef": {"name": request.name}}, *whole_secrets],
        "resources": shapes.resources(target),
        "volumeMounts": mounts,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    spec = {
        "containers": [container],
        "restartPolicy": "Never",
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": math.ceil(target.grace) + UPLOAD_SECONDS,
        "activeDeadlineSeconds": math.ceil(target.time) if target.time else None,
        "serviceAccountName": target.service_account,
        "imagePullSecrets": [{"name": name} for name in shapes.listed(target.image_pull_secrets)],
        "nodeSelector": target.node_selector,
        "tolerations": shapes.tolerations(target),
        "volumes": volumes,
    }
    return {key: value for key, value in spec.items() if value or value is False}


def _add_shared_memory(spec: Json) -> None:
    """PyTorch's data loaders fail with the usual 64 MB. Only what is used takes memory."""
    container = step_container(spec)
    mounts = container.get("volumeMounts", [])
    if not spec.get("hostIPC") and all(mount.get("mountPath") != "/dev/shm" for mount in mounts):
        named = {"name": "stepwell-shm"}
        container["volumeMounts"] = [*mounts, named | {"mountPath": "/dev/shm"}]
        spec["volumes"] = [*spec.get("volumes", ()), named | {"emptyDir": {"medium": "Memory"}}]


def _as_job_patch(patch: Json) -> Json:
    """A pod's keys may stand at the top or under `spec`, without the levels between."""
    top = {key: patch[key] for key in ("apiVersion", "kind", "metadata") if key in patch}
    spec = {key: value for key, value in patch.items() if key not in (*top, "spec")}
    spec |= _mapping(patch, "spec")
    of_job = {key: spec.pop(key) for key in (*_OWN_JOB_KEYS, *_OPEN_JOB_KEYS) if key in spec}
    template = _mapping(of_job, "template")
    spec |= _mapping(template, "spec")
    if isinstance(containers := spec.get("containers"), list):
        # One that brings no image can't be a container of its own.
        spec["containers"] = [
            each | {"name": CONTAINER} if isinstance(each, dict) and "image" not in each else each
            for each in containers
        ]
    return top | {"spec": of_job | {"template": template | {"spec": spec}}}


def _mapping(parent: Json, key: str) -> Json:
    value = parent.get(key) or {}
    if not isinstance(value, dict):
        raise UsageError(f"in `patch`, '{key}' must hold `key: value` lines", "Write it as a Job.")
    return value


def _merged(base: Any, patch: Any) -> Any:
    """Null removes a key. A list's items join those of the same name, or are added."""
    if isinstance(patch, dict):
        base = base if isinstance(base, dict) else {}
        both = base | {key: _merged(base.get(key), value) for key, value in patch.items()}
        return {key: value for key, value in both.items() if value is not None}
    if not isinstance(base, list) or not isinstance(patch, list):
        return patch
    items = list(base)
    for item in patch:
        names = [_name(each) for each in items]
        if _name(item) is None or _name(item) not in names:
            items.append(item)
        else:
            at = names.index(_name(item))
            is_variable = "value" in item or "valueFrom" in item
            items[at] = item if is_variable else _merged(items[at], item)
    return items


def _name(item: object) -> object:
    """A volume may be mounted twice, so mounts go by their paths."""
    return item.get("mountPath", item.get("name")) if isinstance(item, dict) else None


def _essence(manifest: Json) -> object:
    try:
        spec = pod_spec(manifest)
        container = step_container(spec)
        return [
            [manifest["kind"], *map(manifest["metadata"].get, ("name", "namespace"))],
            [
                each["metadata"]["labels"][JOB_LABEL]
                for each in (manifest, manifest["spec"]["template"])
            ],
            [spec["restartPolicy"], *map(manifest["spec"].get, _OWN_JOB_KEYS)],
            [container[key] for key in ("image", "command", "args")],
        ]
    except (KeyError, TypeError, AttributeError, StopIteration):
        return None
