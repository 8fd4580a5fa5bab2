"""Small wheels, so that tests of packages need no index."""

import base64
import hashlib
import zipfile


def build_wheel(folder, name, version, source="", requires=()):
    """Its module has `VERSION`, and whatever `source` defines."""
    folder.mkdir(exist_ok=True)
    about = f"{name}-{version}.dist-info"
    lines = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"]
    files = {
        f"{name}.py": f"VERSION = {version!r}\n{source}",
        f"{about}/METADATA": "\n".join([*lines, *(f"Requires-Dist: {e}" for e in requires), ""]),
        f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    rows = []
    for path, text in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).rstrip(b"=")
        rows.append(f"{path},sha256={digest.decode()},{len(text)}\n")
    files[f"{about}/RECORD"] = "".join([*rows, f"{about}/RECORD,,\n"])
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)


OFFLINE = ["--no-index", "--find-links wheels"]
