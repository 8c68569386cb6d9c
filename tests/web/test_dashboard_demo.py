"""Each of the demo's samples shows what it is there for."""

import pytest
from playwright.sync_api import expect

from foldline.demo.shop import sample_shop


@pytest.fixture
def log(tmp_path):
    with sample_shop(tmp_path) as graph:
        yield graph.checkpointer


def test_the_samples(visit):
    page = visit()
    for where, texts in {
        "thread?id=chat-1": ["Calls order_status", "order req-2013 is cancelled"],
        "thread?id=quote-1": ["The answer of maria", "12900"],
        "thread?id=labels-1": ["杭州", "Caused by KeyError"],
    }.items():
        page.evaluate("where => location.hash = `#/${where}`", where)
        for text in texts:
            expect(page.locator("main")).to_contain_text(text)
