"""Each class that an adapter describes exists in the real library, so that a rename is noticed."""

from importlib import import_module
from pathlib import Path

import pytest

from stepwell import libraries
from stepwell.libraries import adapter_for

# Importing the library alone doesn't define all of its classes.
SUBMODULES = {
    "botocore": "client",
    "numpy": "ma random",
    "pyarrow": "dataset parquet",
    "pydantic": "main type_adapter",
    "scipy": "sparse spatial",
    "sklearn": "cluster ensemble feature_extraction.text neighbors",
    "sqlalchemy": "orm",
}
MODULES = (each.stem for each in Path(libraries.__file__).parent.glob("adapters/[!_]*.py"))


def all_classes():
    found, pending = {}, [object]
    while pending:
        new = {id(each): each for each in type.__subclasses__(pending.pop())}
        pending += (each for key, each in new.items() if key not in found)
        found |= new
    return found.values()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("library", sorted(each for each in MODULES if adapter_for(each).classes))
def test_the_classes_exist(library):
    import_module(library)  # A new one belongs in the extra `test-all`.
    for name in SUBMODULES.get(library, "").split():
        import_module(f"{library}.{name}")
    adapter = adapter_for(library)
    real = {
        each.__name__
        for each in all_classes()
        if adapter_for(str(getattr(each, "__module__", ""))) is adapter
    }
    assert adapter.classes.keys() <= real
