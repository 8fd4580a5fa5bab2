import re
from pathlib import Path

import msgspec
import pytest

from stepwell.backends.azure.batch_account import AutoPool
from stepwell.backends.registry import backend_names, target_type

PAGES = Path(__file__).parents[2] / "docs" / "backends"


@pytest.mark.parametrize("backend", backend_names())
def test_a_backends_page_has_a_row_for_each_key_and_for_no_other(backend):
    text = (PAGES / f"{'containers' if backend == 'local' else backend}.md").read_text()
    tables = re.findall(r"^\| Key \|.*?\n\n", text, re.MULTILINE | re.DOTALL)
    cells = re.findall(r"^\|([^|]+)\|", "".join(tables), re.MULTILINE)
    kinds = [target_type(backend), *[AutoPool] * (backend == "azure-batch")]
    keys = {field.encode_name for kind in kinds for field in msgspec.structs.fields(kind)}
    assert set(re.findall(r"`(\w+)`", "".join(cells))) == keys - {"backend"}
