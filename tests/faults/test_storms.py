"""Faults at random moments, under load. No order is charged twice, and none is lost.

FOLDLINE_TEST_KILLS=1000 makes the long run, and scales the other faults with it; `-s` shows the figures.
"""

import os
import random
import time

import pytest

from faults.processes import until
from faults.proxy import proxied
from faults.shop import LEASE, Shop

KILLS = int(os.environ.get("FOLDLINE_TEST_KILLS", "12"))
ROUNDS = max(KILLS // 50, 2)
pytestmark = pytest.mark.timeout(180 + 2 * KILLS)


@pytest.fixture
def storm(provider, fork, request):
    """`storm(url, fault, times)` strikes a shop again and again, and then checks its orders."""

    def run(url, fault, times, **options):
        shop, chance = Shop(url, provider, fork, **options), random.Random(times)
        with shop.log:
            for number in range(times):
                shop.await_progress(2)
                time.sleep(chance.random() * 0.05)  # to any point of an order
                fault(shop, chance)
                if number % 10 == 9:
                    shop.pick_up()
            shop.await_progress(8)
            figures = shop.close()
        print(f"\n{request.node.name}: {times} faults, {figures}")

    return run


def test_random_kills_among_racing_processes(durable_url, storm):
    storm(durable_url, Shop.kill_one, KILLS)


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_random_freezes_past_the_lease(kind, fresh_url, storm):
    def freeze(shop, chance):
        client = chance.choice(shop.clients)
        client.freeze()
        time.sleep(2 * LEASE)
        client.thaw()

    storm(fresh_url(kind), freeze, ROUNDS)


def test_postgresql_restarts_and_crashes(postgres_server, storm):
    crashes = iter([True, False] * ROUNDS)

    def restart(shop, chance):
        postgres_server.stop(crash=next(crashes))
        postgres_server.start()

    storm(postgres_server.fresh_url(), restart, ROUNDS)


def test_connections_to_postgresql_are_cut_and_replies_are_lost(postgres_server, storm):
    url = postgres_server.fresh_url()
    with proxied(url) as proxy:

        def cut(shop, chance):
            lost = proxy.lost_replies
            proxy.loses_reply_to = lambda request: b"foldline_append" in request and chance.random() < 0.03
            until(lambda: proxy.lost_replies > lost)
            proxy.cut_all()

        storm(url, cut, 3 * ROUNDS, through=proxy.url)


def test_kills_behind_pgbouncer(postgres_server, storm):
    with postgres_server.pgbouncer() as url:
        storm(url, Shop.kill_one, 3 * ROUNDS)
