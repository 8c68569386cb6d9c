import random

from foldline.adapters.logs import sorted_keys


def test_pages_split_and_go_without_changing_the_order(monkeypatch):
    monkeypatch.setattr(sorted_keys, "_LARGEST_PAGE", 3)
    rng, keys, model = random.Random(0), sorted_keys.SortedKeys(), set()
    for turn in range(3000):
        key, low, high = (bytes([rng.randrange(40)]) for _ in range(3))
        if turn // 150 % 2 == 0 and key not in model:
            keys.add(key)
            model.add(key)
        elif turn // 150 % 2 and key in model:
            keys.remove(key)
            model.remove(key)
        between, limit = sorted(key for key in model if low <= key < high), rng.randrange(12)
        assert (keys.first(limit, low, high), keys.count(low, high)) == (between[:limit], len(between))
