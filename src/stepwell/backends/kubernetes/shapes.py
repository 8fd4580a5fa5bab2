"""From the ways in which people write a target's keys to the way that Kubernetes does."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from stepwell.backends.kubernetes.target import KubernetesTarget
from stepwell.model.errors import UsageError
from stepwell.model.names import suggest

Json = dict[str, Any]

# Each kind of volume, with the field that a bare word fills.
_SOURCES = {
    "persistentVolumeClaim": "claimName",
    "hostPath": "path",
    "secret": "secretName",
    "configMap": "name",
    **dict.fromkeys(("emptyDir", "nfs", "csi", "ephemeral", "projected", "downwardAPI"), ""),
    **dict.fromkeys(("image", "azureFile", "iscsi", "fc"), ""),
}
_VOLUME_KEYS = {
    **dict.fromkeys(("claim", "claimName", "pvc"), "persistentVolumeClaim"),
    **dict.fromkeys(("mount", "path"), "mountPath"),
}
_MOUNT_KEYS = ("mountPath", "readOnly", "subPath", "mountPropagation")
_TOLERATION_KEYS = ("key", "operator", "value", "effect", "tolerationSeconds")


def listed(names: list[str] | str) -> list[str]:
    return [names] if isinstance(names, str) else names


def resources(target: KubernetesTarget) -> Json:
    common = {"cpu": target.cpus, "memory": target.memory, "nvidia.com/gpu": target.gpus}
    both = {name: _quantity(name, amount) for name, amount in common.items() if amount}
    sides: dict[str, Mapping[str, object]] = {}
    for name, amount in target.amounts.items():
        if isinstance(amount, dict) != (name in ("requests", "limits")):
            raise UsageError(
                f"`resources` can't have {name}: {amount}",
                "Write `amd.com/gpu: 1`, or put such amounts under `requests` and `limits`.",
            )
        if isinstance(amount, dict):
            sides[name] = amount
        else:
            both[name] = str(amount)
    return {
        side: both | {name: str(amount) for name, amount in sides.get(side, {}).items()}
        for side in ("requests", "limits")
    }


def _quantity(name: str, amount: float) -> str:
    if name == "memory":
        units = [("Gi", 1 << 30), ("Mi", 1 << 20), ("", 1)]
        return next(f"{int(amount) // size}{unit}" for unit, size in units if amount % size == 0)
    return str(int(amount)) if amount == int(amount) else f"{max(round(amount * 1000), 1)}m"


def tolerations(target: KubernetesTarget) -> list[Json]:
    return list(map(_toleration, target.tolerations))


def _toleration(written: str | Json) -> Json:
    if isinstance(written, str):
        pair, _, effect = written.partition(":")
        key, _, value = pair.partition("=")
        written = {k: v for k, v in {"key": key, "value": value, "effect": effect}.items() if v}
    fields = _known(written, _TOLERATION_KEYS, "a toleration")
    if "value" not in fields:
        return {"operator": "Exists"} | fields
    value = fields["value"]
    return fields | {"value": str(value).lower() if isinstance(value, bool) else str(value)}


def volumes(target: KubernetesTarget) -> tuple[list[Json], list[Json]]:
    """The pod's volumes, and the container's mounts."""
    written = target.volumes
    if isinstance(written, dict):
        written = [_keyed_volume(key, source) for key, source in written.items()]
    pairs = [_volume(entry, f"volume-{number}") for number, entry in enumerate(written)]
    return [volume for volume, _ in pairs], [mount for _, mount in pairs]


def _keyed_volume(key: str, source: str | Json) -> str | Json:
    """The key is the path in the pod, or else a name."""
    if isinstance(source, str):
        return f"{source}:{key}" if key.startswith("/") else f"{key}:{source}"
    return {"mountPath" if key.startswith("/") else "name": key, **source}


def _volume(written: str | Json, name: str) -> tuple[Json, Json]:
    if isinstance(written, str):
        parts = re.fullmatch(r"([^:]+)(?::(/[^:]*))?(?::(ro|rw))?", written)
        kind = "hostPath" if written.startswith("/") else "claim"
        written = {kind: parts[1], "mountPath": parts[2]} if parts else {}
        written |= {"readOnly": True} if parts and parts[3] == "ro" else {}
    fields = _known(written, ["name", *_MOUNT_KEYS, *_SOURCES, *_VOLUME_KEYS], "a volume")
    fields = {_VOLUME_KEYS.get(key, key): value for key, value in fields.items()}
    kinds = [kind for kind in _SOURCES if kind in fields]
    source = fields[kinds[0]] if len(kinds) == 1 else ()
    if isinstance(source, str) and _SOURCES[kinds[0]]:
        source = {_SOURCES[kinds[0]]: source}
    if source is None or isinstance(source, dict):
        source = {_camel(key): value for key, value in (source or {}).items()}
        path = fields.get("mountPath") or (kinds == ["hostPath"] and source.get("path"))
        if isinstance(path, str) and path.startswith("/"):
            named = {"name": fields.get("name", name)}
            mount = {key: fields[key] for key in _MOUNT_KEYS if key in fields}
            return named | {kinds[0]: source}, named | mount | {"mountPath": path}
    raise UsageError(
        "each of `volumes` needs one source, and an absolute path to be mounted at",
        "Write `my-claim:/data`, or `{mount_path: /data, nfs: {server: files, path: /data}}`.",
    )


def secrets(target: KubernetesTarget) -> tuple[list[Json], list[Json]]:
    """The container's `envFrom` and `env`."""
    written: Any = [target.secrets] if isinstance(target.secrets, str) else target.secrets
    if isinstance(written, dict):
        written = [{"env": variable, **_secret(each)} for variable, each in written.items()]
    whole, single = [], []
    for entry in written:
        fields = _secret(entry)
        name, key, variable = fields["name"], fields.get("key"), fields.get("env")
        if key or variable:
            single.append(from_secret(variable or key, name, key or variable))
        else:
            whole.append({"secretRef": {"name": name}})
    return whole, single


def _secret(written: str | Json) -> Json:
    if isinstance(written, str):
        written = dict(zip(("secret", "key"), re.split("[/:]", written, maxsplit=1), strict=False))
    fields = _known(written, ("name", "secret", "key", "env"), "a secret")
    if "secret" in fields:
        # Beside `secret`, a name can only be the variable's.
        fields |= {"env": fields["name"]} if "name" in fields else {}
        fields["name"] = fields.pop("secret")
    # What isn't a name may be the secret itself, so it isn't shown.
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]*", str(fields.get("name", ""))):
        raise UsageError(
            "each of `secrets` must name a Secret in the cluster",
            "Write `[my-secret]` for all its keys, or `{VARIABLE: my-secret/key}`. "
            "To pass a value from here, put `VARIABLE: ${VARIABLE}` under `env`.",
        )
    return {key: str(value) for key, value in fields.items()}


def from_secret(variable: object, secret: str, key: object) -> Json:
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}


def _known(written: Mapping[str, Any], keys: Collection[str], what: str) -> Json:
    for key in written:
        if _camel(key) not in keys:
            raise UsageError(f"'{key}' isn't a key of {what}", suggest(_camel(key), keys, "keys"))
    return {_camel(key): value for key, value in written.items()}


def _camel(key: str) -> str:
    return re.sub("_([a-z])", lambda letter: letter[1].upper(), key)
