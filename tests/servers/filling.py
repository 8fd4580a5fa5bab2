"""This gives a server many blobs, far quicker than uploads would."""

import json
from pathlib import Path


def clone_in_azurite(folder: Path, keys: list[str]) -> None:
    """Add blobs in the files of a stopped server that holds one."""
    file = folder / "__azurite_db_blob__.json"
    database = json.loads(file.read_bytes())
    [blobs] = (table for table in database["collections"] if table["name"] == "$BLOBS_COLLECTION$")
    [first] = blobs["data"]
    blobs["data"] = [{**first, "name": key, "$loki": n} for n, key in enumerate(sorted(keys), 1)]
    blobs.update(maxId=len(keys), idIndex=None)
    for index in blobs["binaryIndices"].values():
        index.update(values=list(range(len(keys))))
    file.write_text(json.dumps(database))
