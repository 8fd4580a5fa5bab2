import pytest

from stepwell.model.errors import DamagedError
from stepwell.store.store import Store


@pytest.mark.parametrize("use", ["get", "local", "copy_to", "publish"])
def test_a_run_takes_back_an_object_that_gc_has_just_thrown_away(tmp_path, use):
    store = Store("store", tmp_path, create=True)
    objects, digest = store.objects, store.objects.put(b"needed")
    arguments = {"copy_to": [tmp_path / "copy"], "publish": ["copy"]}.get(use, [])
    store.trash.throw("heap", objects.key(digest))
    getattr(objects, use)(digest, *arguments)
    assert store.volume.get(objects.key(digest)) == b"needed"

    store.volume.delete(objects.key(digest))
    store.volume.remove_tree("_store/trash")
    objects.forget()
    with pytest.raises(DamagedError, match="missing"):
        getattr(objects, use)(digest, *arguments)
    store.close()
