import json
import textwrap
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

import stepwell
from stepwell.backends.registry import backend_names, target_type
from stepwell.config.schema import json_schema
from stepwell.config.settings import find_root, load_settings, target_of
from stepwell.model.errors import UsageError
from stepwell.model.options import Options

CONFIG = """\
store: données
compute:
  __default__: {backend: local}
  gpu: {backend: local, max_parallel: 1}
  big: {memory: 1Gi}
plain_tags: [reporting]
profiles:
  cluster:
    store: s3://${BUCKET}/stepwell
    compute:
      __default__: {backend: ray}
      gpu: {backend: kubernetes, image: "registry.example/train:${TAG:-7}", gpus: 1, memory: 32Gi}
      tpu: {backend: slurm, partition: tpu, env: {DEBUG: true, WORKERS: 4, KEPT: "$${BUCKET}"}}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    for name in ("STEPWELL_STORE", "BUCKET", "TAG"):
        monkeypatch.delenv(name, raising=False)

    def load(text, profile=None, store=None, kinds=target_type):
        data = text if isinstance(text, bytes) else textwrap.dedent(text).encode()
        (tmp_path / "stepwell.yaml").write_bytes(data)
        return load_settings(tmp_path, profile, store, kinds)

    return load


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_it_loads_however_it_was_saved(load, encoding, newline):
    assert load(CONFIG.replace("\n", newline).encode(encoding)) == load(CONFIG)
    assert load(CONFIG).store == "données"


@pytest.mark.parametrize("text", ["", "# nothing\n", "compute:\nprofiles:\nplain_tags:\nstore:\n"])
def test_an_empty_file_gives_the_defaults(load, text):
    assert (load(text).store, list(load(text).compute)) == (".stepwell", ["__default__"])


@pytest.mark.parametrize("written", ["16Gi", "16GB", "16g", "16 GiB", "16384Mi"])
def test_memory(load, written):
    assert load(f"compute: {{big: {{memory: {written}}}}}").compute["big"].memory == 16 << 30


def test_variables_are_needed_only_where_they_are_used(load, monkeypatch):
    assert load(CONFIG, "cluster", store="s3://other").store == "s3://other"
    with pytest.raises(UsageError, match=r"yaml:9: the variable BUCKET isn't set"):
        load(CONFIG, "cluster")
    monkeypatch.setenv("BUCKET", "team")
    settings = load(CONFIG, "cluster")
    assert settings.store == "s3://team/stepwell"
    assert settings.compute["gpu"].image == "registry.example/train:7"
    assert settings.compute["tpu"].env == {"DEBUG": "true", "WORKERS": "4", "KEPT": "${BUCKET}"}


@pytest.mark.parametrize("written", ["3.10", "010", "0x1F", "1e3", "1_000", "True", "2024-01-31"])
def test_text_is_taken_as_it_was_written(load, written):
    target = f"{{env: {{V: {written}}}, options: [{written}], cpus: 0.50}}"
    settings = load(f"compute:\n  {written}: {target}")
    target = settings.compute[written]
    assert (target.env, target.options, target.cpus) == ({"V": written}, [written], 0.5)


def test_a_backend_may_be_a_variable_of_another_profile(load):
    text = "profiles: {ci: {compute: {gpu: {backend: '${BUCKET}', partition: a}}}}"
    assert list(load(text).compute) == ["__default__"]
    with pytest.raises(UsageError, match="BUCKET isn't set"):
        load(text, "ci")


def test_an_empty_profile_is_the_top_level(load):
    settings = load("store: here\ncompute:\n  gpu:\nprofiles:\n  laptop:\n", "laptop")
    assert (settings.store, list(settings.compute)) == ("here", ["gpu", "__default__"])


def test_a_null_stays_in_a_patch_where_it_removes_a_key(load):
    text = "compute: {a: {backend: kubernetes, image: a, patch: {restartPolicy: null}}}"
    assert load(text).compute["a"].patch == {"restartPolicy": None}


def test_default_is_a_tag_like_any_other_beside_the_default_target(load):
    assert load("compute: {default: {gpus: 1}, __default__: {}}").compute["default"].gpus == 1


def test_a_mistyped_url_is_no_folder_in_a_flag_or_a_variable_either(load, monkeypatch):
    with pytest.raises(UsageError, match="two slashes"):
        load("", store="az:container")
    monkeypatch.setenv("STEPWELL_STORE", "gs:/bucket")
    with pytest.raises(UsageError, match="two slashes"):
        load("")


def test_a_config_with_the_other_suffix_is_not_passed_over(tmp_path):
    (tmp_path / "stepwell.yml").touch()
    with pytest.raises(UsageError, match=r"Rename it to stepwell\.yaml"):
        load_settings(tmp_path)


def test_the_flag_beats_the_variable_which_beats_the_file(load, monkeypatch):
    monkeypatch.setenv("STEPWELL_STORE", "/from/variable")
    assert load(CONFIG).store == "/from/variable"
    assert load(CONFIG, store="/from/flag").store == "/from/flag"


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("store: a\nlayot: b", 2, "Did you mean 'layout'"),
        ("store: a\n\nstore: b", 3, 'duplicate key "store"'),
        ("compute:\n  gpu:\n    max_paralel: 1", 3, "Did you mean 'max_parallel'"),
        ("compute:\n  gpu:\n    max_parallel: many", 3, "'max_parallel' can't be 'many'"),
        ("compute:\n  gpu:\n    max_parallel: 0", 3, ">= 1"),
        ("compute:\n  gpu:\n    memory: 16", 3, "with a unit"),
        ("compute:\n  gpu:\n    backend: kubernets", 3, "Did you mean 'kubernetes'"),
        ("compute:\n  gpu:\n    backend: kubernetes", 2, "'image'"),
        ("compute:\n  gpu: {backend: ray,\n    partition: a}", 3, "'partition' isn't a key"),
        ("compute:\n  gpu: local", 2, "must hold `key: value` lines"),
        ("profiles:\n  unused:\n    stor: a", 3, "Did you mean 'store'"),
        ("compute:\n  gpu: {env: {A=b: c}}", 2, "NAME: value"),
        ("store:\xa0a\nlayout: b", 2, "no-break spaces"),
        ("\nstore: s3:/bucket/a", 2, "like s3://bucket/prefix"),
        ("store: ftp://files.example/a", 1, "Name a folder, or an s3://"),
        ("store: $HOME/a", 1, "write ${HOME}"),
        ("compute:\n  default: {backend: ray}", 2, "Write __default__"),
        ("plain_tags: a", 1, "as in [a]"),
        ("observe: pyton", 1, "Did you mean 'python'"),
        ("compute:\n\tgpu: {}", 2, "Indent with spaces"),
        ("\nlayout: 'a/{run_id}'", 2, "needs {run_id} and {step_id}"),
        ("layout: '{run}/{step_id}'", 1, "Did you mean 'run_id'"),
        ("layout: '../{run_id}/{step_id}'", 1, "isn't a path within the store"),
        ("\nstore: é".encode("latin-1"), 2, "Save the file as UTF-8"),
    ],
)
def test_a_mistake_gives_its_line_and_a_remedy(load, text, line, words):
    with pytest.raises(UsageError) as raised:
        load(text)
    assert raised.value.where.endswith(f"stepwell.yaml:{line}")
    assert words in str(raised.value)


def test_reports_are_not_held_up_by_a_broken_target(load):
    assert load("store: here\ncompute: {gpu: {backend: gone}}", kinds=None).store == "here"


@pytest.mark.parametrize(
    ("tags", "target"),
    [((), "__default__"), (("gpu", "reporting"), "gpu"), (("tpu",), "__default__")],
)
def test_routing(load, tags, target):
    assert target_of(Options("train", tags), load(CONFIG), "") == target


def test_wrong_tags(load):
    with pytest.raises(UsageError, match=r"(?s)'train' has the tag 'gpus'.*Did you mean 'gpu'"):
        target_of(Options("train", ("gpus",)), load(CONFIG), "")
    with pytest.raises(UsageError, match="different targets: gpu, big"):
        target_of(Options("train", ("gpu", "big")), load(CONFIG), "")
    assert target_of(Options("train", ("anything",)), load("store: a"), "") == "__default__"


def test_the_config_marks_the_root_before_a_nearer_pyproject(tmp_path):
    inner = tmp_path / "package" / "flows"
    inner.mkdir(parents=True)
    (inner.parent / "pyproject.toml").touch()
    assert find_root(inner) == inner.parent
    (tmp_path / "stepwell.yaml").touch()
    assert find_root(inner) == tmp_path


def test_the_shipped_schema_is_current_and_tells_right_from_wrong():
    schema = json.loads(Path(stepwell.__file__).with_name("stepwell.schema.json").read_text())
    assert schema == json_schema({name: target_type(name) for name in backend_names()})
    validator = jsonschema.Draft202012Validator(schema)
    validator.validate(YAML(typ="safe").load(CONFIG))
    for wrong in ({"stor": "a"}, {"compute": {"a": {"backend": "ray", "partition": "b"}}}):
        assert not validator.is_valid(wrong)
