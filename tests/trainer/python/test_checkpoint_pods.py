"""The choice of partners, and the sum that says whether the snapshots fit, over many shapes of job."""

import collections
import itertools
import random
import re

import pytest

from gradkeel._snapshots.memory import Place, Room
from gradkeel.torch._checkpoint.pods import Usage, choose_partners, find_shortage

MIB = 1 << 20
PLENTY = Room(1 << 50, 1 << 50)


def places_on(nodes, **fields):
    """A rank for each worker."""
    usual = Place("job", "", 0, len(nodes), in_place=True, on_cluster=True, own_container=True)._replace(**fields)
    return [usual._replace(worker=worker, node=node) for worker, node in enumerate(nodes)]


def test_every_pod_has_a_partner_on_another_node_if_there_is_one_and_the_copies_are_spread_as_evenly_as_can_be():
    for nodes in (each for count in range(2, 8) for each in itertools.product("abc", repeat=count)):
        places = places_on(nodes)
        partners = choose_partners(places)
        assert partners == choose_partners(places[::-1] + places[:2]), "the ranks' order or number matters"
        assert partners.keys() == set(range(len(nodes))) >= set(partners.values())
        assert all(worker != partner for worker, partner in partners.items())
        most, least_load = max(collections.Counter(nodes).values()), 1
        if most < len(nodes):
            assert all(nodes[worker] != nodes[partner] for worker, partner in partners.items()), nodes
            least_load = -(-most // (len(nodes) - most))  # the fullest node's copies must go to the other pods
        assert max(collections.Counter(partners.values()).values()) == least_load, nodes


def test_one_pod_has_no_partner():
    assert choose_partners(places_on("a") * 2) == {}


def test_the_first_half_of_the_pods_has_all_that_the_second_has():
    assert {choose_partners(places_on("abcdef"))[worker] for worker in (3, 4, 5)} == {0, 1, 2}


def test_the_limit_that_is_asked_for_is_enough_and_little_more_than_two_copies_of_each_share():
    chance = random.Random(0)
    for _ in range(200):
        pods = places_on([chance.choice("abc") for _ in range(chance.randint(1, 5))])
        places = [each for each in pods for _ in range(chance.randint(1, 3))]
        sizes = [chance.randrange(10 * MIB, 900 * MIB) for _ in places]
        partners, short, held = choose_partners(places), chance.choice(pods).worker, chance.randrange(5) * MIB

        def shortage(free, places=places, sizes=sizes, partners=partners, short=short, held=held):
            rooms = [[PLENTY, Room(free + held, free) if each.worker == short else PLENTY] for each in places]
            return find_shortage(places, [Usage(*each, held) for each in zip(sizes, rooms, strict=True)], partners)

        advice = rf"of worker {short} need .*raise spec.sidecar.resources.limits.memory by at least (\d+) MiB$"
        asked = int(re.search(advice, shortage(0))[1]) * MIB
        assert shortage(asked) is None
        assert shortage(asked - MIB).endswith("by at least 1 MiB")
        by_rank = zip(places, sizes, strict=True)
        shares = sum(size for each, size in by_rank if short in (each.worker, partners.get(each.worker)))
        assert 2 * shares <= asked + held <= 2 * shares * 1.025 + MIB


@pytest.mark.parametrize(
    ("nodes", "fields", "rooms", "expected"),
    [
        ("ab", {}, [Room(0, 500 * MIB)], None),
        (
            "aa",
            {},
            [Room(0, 500 * MIB)],
            r"on 'a' need 80\d\.\d MiB.* machine has only 500.0 MiB free, which is 30\d MiB",
        ),
        ("aa", {}, [PLENTY, Room(600 * MIB, 500 * MIB)], None),
        ("aa", {"on_cluster": False, "own_container": False}, [PLENTY, Room(0, 500 * MIB)], "raise that limit by"),
        (
            "ab",
            {"own_container": False},
            [PLENTY, Room(0, 300 * MIB)],
            r"trainer container's memory limit by at least 10\d",
        ),
    ],
)
def test_sidecars_that_share_memory_are_counted_together_and_the_right_limit_is_named(nodes, fields, rooms, expected):
    found = find_shortage(places_on(nodes, **fields), [Usage(100 * MIB, rooms, 0)] * 2, {0: 1, 1: 0})
    assert found is None if expected is None else re.search(expected, found)
