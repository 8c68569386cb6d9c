"""Filters, words and vectors, and the same calls on LangGraph's store."""

import asyncio
from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.embeddings import DeterministicFakeEmbedding
from langgraph.store.memory import InMemoryStore as PeerStore

from foldline.kernel.errors import InvalidArgument
from foldline.store.memory import InMemoryStore

NS = ("notes",)


def filled(values, **options):
    store = InMemoryStore(**options)
    for key, value in values.items():
        store.put(NS, key, value)
    return store


def found(store, **search):
    return [item.key for item in store.search(NS, **search)]


namespaces = st.lists(st.sampled_from(["a", "ab", "b"]), min_size=1, max_size=3).map(tuple)
patterns = st.lists(st.sampled_from(["a", "b", "*"]), max_size=2).map(tuple)
numbers = st.sampled_from([0, 1, 1.5, "2", "10"])
others = st.sampled_from([None, "x", [1], [1, 2], {"k": 1}, {"k": 1, "j": 2}, {"k": [1]}])
comparisons = st.dictionaries(
    st.sampled_from(["$gt", "$gte", "$lt", "$lte", "$eq", "$ne"]), numbers, min_size=1
)


@settings(max_examples=120)
@given(
    st.lists(
        st.tuples(namespaces, st.sampled_from("zyx"), st.fixed_dictionaries({"n": numbers, "o": others}))
    ),
    st.fixed_dictionaries({}, optional={"n": numbers | comparisons, "o": others}),
    st.fixed_dictionaries(
        {"prefix": patterns, "suffix": patterns, "max_depth": st.none() | st.integers(1, 2)}
    ),
    st.fixed_dictionaries({"offset": st.integers(0, 2), "limit": st.integers(1, 4)}),
)
def test_langgraph_gives_the_same_items_and_namespaces(puts, filter, listing, page):
    def run(store):
        for put in sorted(puts, key=lambda put: put[0]):  # we order namespaces by name, it by first use
            store.put(*put)
        searches = [store.search(prefix, filter=filter, **page) for prefix in [(), ("a",), ("a", "b")]]
        items = [[(i.namespace, i.key, i.value, i.score) for i in search] for search in searches]
        return items, store.list_namespaces(**listing, **page)

    assert run(InMemoryStore()) == run(PeerStore())


def test_filters_order_dates_and_pass_over_what_cannot_be_compared():
    store = filled(
        {"old": {"on": date(2020, 1, 1)}, "new": {"on": date(2026, 1, 1)}, "odd": {"on": []}, "no": {}}
    )
    assert found(store, filter={"on": {"$gt": date(2025, 1, 1)}}) == ["new"]
    assert found(store, filter={"on": {"$in": {None, date(2020, 1, 1)}}}) == ["old", "no"]
    assert found(store, filter={"on": {"$nin": [None, []]}}) == ["old", "new"]
    for bad in ({"filter": {"on": {"$near": 1}}}, {"filter": {"on": {"$in": "ab"}}}, {"limit": -1}):
        with pytest.raises(InvalidArgument):
            InMemoryStore().search(NS, **bad)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("green tea", ["green", "black"]),
        ("likes coffee", ["coffee", "green", "black"]),
        ("CAFE", ["coffee"]),
        ("text", []),
        ("gree", []),
        ("北京", ["beijing"]),
        ("谁住在南京？", ["nanjing", "beijing"]),
        ("茶", ["beijing"]),
        ("iphone", ["nanjing"]),
        ("किताब", ["hindi"]),
        ("कातिब", []),
        ("4711", ["order"]),
        ("%", []),
    ],
)
def test_a_query_ranks_by_words(query, expected):
    texts = {
        "black": "Likes black tea, with milk and two sugars",
        "green": "Likes green tea",
        "coffee": "Takes coffee at the café",
        "beijing": "他住在北京，喜欢喝绿茶",
        "nanjing": "她住在南京，用iPhone",
        "hindi": "यह किताब है।",
        "order": {"ids": [4711]},
    }
    assert found(filled({key: {"text": text} for key, text in texts.items()}), query=query) == expected


def test_a_query_obeys_fields_filter_and_paging():
    values = {str(n): {"title": "tea", "note": "cake", "n": n} for n in range(4)}
    store = filled(values, index={"fields": ["title"]})
    store.put(NS, "hidden", values["3"], index=False)
    store.put(NS, "by note", values["3"], index=["note"])
    assert found(store, query="cake") == ["by note"]
    assert found(store, query="tea", filter={"n": {"$gt": 0}}, offset=1) == ["2", "3"]


@pytest.mark.parametrize(
    "fields", [None, ["title"], ["parts[*].text", "title"], ["parts[-1]"], ["{title,meta.by}"], ["meta.*"]]
)
def test_langgraph_gives_the_same_semantic_ranking(fields):
    def run(make):
        store = make(index={"embed": DeterministicFakeEmbedding(size=8), "dims": 8, "fields": fields})
        store.put(NS, "plain", {"title": "unindexed"}, index=False)
        for n in range(6):
            parts = [{"text": f"part {n} {m}"} for m in range(n)]
            store.put(NS, str(n), {"title": f"题 {n}", "parts": parts, "meta": {"by": f"b{n}", "n": n}})
        items = store.search(NS, query="题 3")
        assert items == asyncio.run(store.asearch(NS, query="题 3"))
        return [item.key for item in items], [item.score for item in items]

    (ours, scores), (theirs, peer_scores) = run(InMemoryStore), run(PeerStore)
    assert (ours, scores) == (theirs, pytest.approx(peer_scores, abs=1e-6))


def count_letters(texts):
    return [[text.count("a"), text.count("b")] for text in texts]


def test_an_async_embed_function_serves_the_async_names():
    async def embed(texts):
        return count_letters(texts)

    async def use():
        for text in ("aab", "bb", "c"):
            await store.aput(NS, text, {"text": text})
        return [(item.key, round(item.score, 2)) for item in await store.asearch(NS, query="b")]

    store = InMemoryStore(index={"embed": embed, "dims": 2, "fields": ["text"]})
    assert asyncio.run(use()) == [("bb", 1), ("aab", 0.45), ("c", 0)]
    with pytest.raises(InvalidArgument, match="async"):
        store.search(NS, query="b")


def test_vectors_of_another_length_are_refused():
    store = filled({"k": {"text": "ab"}}, index={"embed": count_letters, "dims": 2})
    with pytest.raises(InvalidArgument, match="dims is 3"):
        store.configured(index={"embed": count_letters, "dims": 3}).put(NS, "k", {})
    with pytest.raises(InvalidArgument, match="put the items again"):
        store.configured(index={"embed": lambda texts: [[1, 2, 3]]}).search(NS, query="a")


@given(st.text(st.characters(codec="ascii")), st.text(st.characters(codec="ascii")))
def test_plain_ascii_is_cut_into_the_same_words_as_other_text(text, query):
    def scores(ending):
        store = filled({"k": {"text": text + ending}})
        return [item.score for item in store.search(NS, query=f"{query} {text}.")]

    assert scores("") == scores("。")


def test_a_repeated_filter_sees_what_another_store_has_changed_and_not_what_a_reader_has():
    store = filled({"a": {"tags": ["old"]}, "b": {"tags": ["new"]}})
    store.search(NS, filter={"tags": ["new"]})[0].value["tags"].clear()
    assert found(store, filter={"tags": ["new"]}) == ["b"]
    other = store.configured()
    other.put(NS, "a", {"tags": ["new"]})
    assert found(store, filter={"tags": ["new"]}) == ["a", "b"]
    other.delete(NS, "b")
    assert found(store, filter={"tags": ["new"]}) == ["a"]
