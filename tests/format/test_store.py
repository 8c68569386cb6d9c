"""The store, shared with a process of 0.2.0 and then indexed."""

import foldline


def test_both_versions_find_all_items_and_a_rebuild_indexes_them(released, durable_url):
    def ours():
        return [item.key for item in log.store.configured().search(("notes",), filter={"n": 1})]

    with released.process(durable_url) as ask:
        ask("put_notes", {"a": 1, "b": 2, "c": 1})
        with foldline.connect(durable_url) as log:
            log.store.put(("notes",), "d", {"n": 1})
            assert ours() == ["a", "c", "d"]
            if is_connected := not durable_url.startswith("file:"):
                assert ask("find_notes", 1) == ["a", "c", "d"]
            assert log.rebuild().ok and not list(log.event_store.records(b"so"))
            assert ours() == ["a", "c", "d"]
            if is_connected:
                ask("put_notes", {"a": 2, "b": 1, "e": 1})
                assert ours() == ["b", "c", "d", "e"]
