"""Chooses each pod's partner, and works out whether the snapshots fit in the sidecars' memory. Pure."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

from ..._snapshots.memory import Place, Room, capacity_for
from ..._snapshots.parts import describe_bytes

_SLOTS = 2


class Usage(NamedTuple):
    """One rank's part, and what its sidecar has."""

    size: int
    rooms: Sequence[Room]  # the machine's first
    held: int


def choose_partners(places: Sequence[Place]) -> dict[int, int]:
    """By worker, the one that keeps a copy of its parts. It is on another node, if there is one.

    Each pod keeps one other's copies, unless a node has more than half the pods. Then the rest take turns.
    """
    nodes = collections.defaultdict(list)
    for worker, node in sorted({(place.worker, place.node) for place in places}):
        nodes[node].append(worker)
    by_size = sorted(nodes.values(), key=len, reverse=True)
    workers = [worker for node in by_size for worker in node]
    if len(workers) < 2:
        return {}
    largest, rest = by_size[0], workers[len(by_size[0]) :]
    if len(largest) > len(rest) > 0:
        return {**{worker: rest[at % len(rest)] for at, worker in enumerate(largest)}, **dict(zip(rest, largest))}
    # Half way round is past any node's pods. It also lets the first half of a job go on without the second.
    return {worker: workers[(at + len(workers) // 2) % len(workers)] for at, worker in enumerate(workers)}


def find_shortage(places: Sequence[Place], usages: Sequence[Usage], partners: dict[int, int]) -> str | None:
    """Describes the largest lack of memory. The two sequences are by rank."""
    own: dict[int, int] = collections.Counter()
    copies: dict[int, int] = collections.Counter()
    for place, usage in zip(places, usages):
        own[place.worker] += capacity_for(usage.size)
        if place.worker in partners:
            copies[partners[place.worker]] += capacity_for(usage.size)
    pods = {place.worker: (place, usage) for place, usage in zip(places, usages)}
    needs = {worker: _SLOTS * (own[worker] + copies[worker]) for worker in pods}
    node_needs: dict[str, int] = collections.Counter()
    node_held: dict[str, int] = collections.Counter()
    for worker, (place, usage) in pods.items():
        node_needs[place.node] += needs[worker]
        node_held[place.node] += usage.held

    shortages = []
    for worker, (place, usage) in pods.items():
        for number, room in enumerate(usage.rooms):
            # A node's sidecars share its memory. Without a cluster they share their limits too.
            is_shared = number == 0 or not place.on_cluster
            need, held = (node_needs[place.node], node_held[place.node]) if is_shared else (needs[worker], usage.held)
            if need > held + room.free:
                who = f"on {place.node!r}" if is_shared else f"of worker {worker}"
                reason = "two copies of the ranks' share" + (" and two of a partner's" if copies[worker] else "")
                lack = need - held - room.free
                text = f"the snapshots {who} need {describe_bytes(need)}, for {reason}, but "
                shortages.append((lack, text + _describe_limit(place, room, number == 0, held, lack)))
    return max(shortages)[1] if shortages else None


def _describe_limit(place: Place, room: Room, is_machine: bool, held: int, lack: int) -> str:
    left, mebibytes = describe_bytes(held + room.free), -(-lack >> 20)
    if is_machine:
        return f"that machine has only {left} free, which is {mebibytes} MiB too little"
    if place.own_container:
        setting = "spec.sidecar.resources.limits.memory"
    else:
        setting = "the trainer container's memory limit" if place.on_cluster else "that limit"
    return f"a memory limit of {describe_bytes(room.limit)} leaves {left}; raise {setting} by at least {mebibytes} MiB"
