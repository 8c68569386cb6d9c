import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, RemoveMessage
from langgraph.graph import message as peer
from msgspec.msgpack import Ext, decode, encode

from foldline.graph.message import REMOVE_ALL_MESSAGES, add_messages
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.patches import MISSING
from foldline.kernel.values import digest, freeze, thaw

FORMS = {
    "human": lambda text, id: HumanMessage(text, id=id),
    "ai": lambda text, id: AIMessage(text, id=id),
    "chunk": lambda text, id: AIMessageChunk(text, id=id),
    "dict": lambda text, id: {"role": "user", "content": text, "id": id},
    "pair": lambda text, id: ("assistant", text),
    "text": lambda text, id: text,
    "remove": lambda text, id: RemoveMessage(id=id or "1"),
}
IDS = ["1", "2", "3", None]


def specs(forms):
    spec = st.tuples(st.sampled_from(forms), st.sampled_from("xyz"), st.sampled_from(IDS))
    return spec | st.lists(spec, max_size=5)


def made(spec):
    return [made(one) for one in spec] if isinstance(spec, list) else FORMS[spec[0]](*spec[1:])


def outcome(reduce, left, right):
    try:
        chat = reduce(made(left), made(right))
    except ValueError:
        return "refused"
    assert all(message.id for message in chat)
    return [(type(m), m.content, m.id if m.id in IDS else "new") for m in chat]


def on_stored(left, right):
    return thaw(add_messages.stored_reducer(freeze(left), freeze(right)))


def as_the_kernel_does(left, right):
    return on_stored(left, add_messages.prepare_write(right))


@settings(max_examples=300)
@given(specs(list(FORMS)[:-1]), specs([*FORMS, "remove"]))
def test_langgraph_merges_the_same_way(left, right):
    expected = outcome(peer.add_messages, left, right)
    for reduce in (add_messages, on_stored, as_the_kernel_does):
        assert outcome(reduce, left, right) == expected


@pytest.mark.parametrize("reduce", [add_messages, on_stored, peer.add_messages])
def test_removing_all_keeps_what_follows(reduce):
    write = ["dropped", RemoveMessage(id=REMOVE_ALL_MESSAGES), "kept"]
    assert [message.content for message in reduce(["old"], write)] == ["kept"]


def test_a_step_reuses_the_stored_messages_and_the_ids_of_the_logged_write():
    chat = add_messages.stored_reducer(MISSING, freeze([f"message {n}" for n in range(50)]))
    write = freeze(add_messages.prepare_write([("assistant", "hello")]))
    after = add_messages.stored_reducer(chat, write)
    assert list(map(id, after)) == list(map(id, chat + write))


@settings(max_examples=100)
@given(st.lists(st.tuples(st.integers(-2, 0), specs([*FORMS, "remove"])), max_size=5))
def test_a_chat_that_goes_on_or_forks_is_merged_as_a_new_one_is(turns):
    chats = [freeze([HumanMessage("first", id="first")])]
    for back, written in turns:
        chat = chats[max(back - 1, -len(chats))]
        write = freeze(add_messages.prepare_write(made(written if isinstance(written, list) else [written])))
        try:
            expected = freeze(add_messages(thaw(chat), thaw(write)))
        except ValueError:
            assert not add_messages.only_adds(chat, write)
            continue
        assert not add_messages.only_adds(chat, write) or expected == chat + write
        chats.append(add_messages.stored_reducer(chat, write))
        assert chats[-1] == expected


def test_only_new_messages_are_just_appended():
    chat, new = (freeze([HumanMessage(id, id=id) for id in ids]) for ids in ("ab", "c"))
    assert add_messages.only_adds(chat, new)
    assert not add_messages.only_adds(chat + new, new)
    assert not add_messages.only_adds(chat, new + new)
    assert not add_messages.only_adds([*chat, "not yet a message"], new)
    assert not add_messages.only_adds([*chat, None], new)


def test_a_message_that_was_given_an_id_is_still_the_same_input():
    message = HumanMessage("hi", id=None)
    before = digest(freeze(message))
    add_messages.prepare_write([message])
    assert message.id
    assert digest(freeze(message)) == before


def test_a_message_whose_class_is_not_loaded_stays_in_the_chat():
    fields = decode(freeze(HumanMessage("hi", id="1")).data)
    foreign = Ext(1, encode({**fields, "$type": "elsewhere:Custom"}))
    assert add_messages.stored_reducer([foreign], freeze("next"))[0] is foreign
    assert add_messages.stored_reducer([foreign], freeze(RemoveMessage(id="1"))) == []


def test_the_openai_format_keeps_ids():
    def chat():
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
        return [HumanMessage([image], id="1")]

    (ours,) = add_messages(format="langchain-openai")([], chat())
    (theirs,) = peer.add_messages(format="langchain-openai")([], chat())
    assert (ours.content, ours.id) == (theirs.content, "1")
    assert ours.content[0]["type"] == "image_url"


def test_bad_arguments_are_refused():
    with pytest.raises(InvalidArgument, match="format"):
        add_messages(format="other")
    with pytest.raises(InvalidArgument, match="None is not a message"):
        add_messages(["hi"], None)


def test_langchain_is_needed_only_at_first_use():
    code = """
import sys
sys.modules["langchain_core"] = None
from foldline.graph.message import MessagesState, add_messages
print("imported")
add_messages([], ["hi"])
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "imported\n"
    assert "MissingExtra: add_messages needs the 'langchain' extra" in done.stderr
