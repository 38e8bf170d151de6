"""The collectives of the soak's ranks: every operation, at random sizes, on several groups at once, without PyTorch.

All ranks draw the same calls from one seed and start them in one order, so they cannot deadlock. Each rank draws for
itself how its memory is laid out, which calls block, and the order in which it waits for the others. Every result is
checked. Values are whole numbers whose sums fit in 8 bits, so every type holds them exactly, compressed or not.
"""

import array
import contextlib
import ctypes
import dataclasses
import itertools
import json
import math
import os
import random
import struct
import zlib
from pathlib import Path

from gradkeel import GradkeelError, _abi
from gradkeel._abi import Op
from gradkeel._client import Group, Operation

MAX_BYTES = 4 << 20
MAX_AT_ONCE = 4
TIMEOUT_MS = 600_000
MAX_RANKS = 4
PERIOD = 61  # a prime, and every value is below it
SUM, AVERAGE, MIN, MAX = 0, 2, 4, 5
REDUCTIONS = {SUM: sum, AVERAGE: lambda values: sum(values) / len(values), MIN: min, MAX: max}
FLOAT32, BFLOAT16, INT32 = 2, 4, 9
# The letter that `struct` has for each of gradkeel.h's types. A bfloat16 is the upper half of a float32.
LETTERS = {1: "d", FLOAT32: "f", 3: "e", BFLOAT16: "f", 8: "q", INT32: "i", 12: "B"}
REDUCING = [Op.ALLREDUCE, Op.REDUCE, Op.REDUCE_SCATTER]
WITH_EQUAL_COUNTS = [*REDUCING, Op.BROADCAST, Op.ALLGATHER, Op.GATHER, Op.SCATTER]
OPERATIONS = [*WITH_EQUAL_COUNTS, Op.ALLTOALL, Op.BARRIER, *[Op.ALLREDUCE] * 3]
# The faults that make one rank's call differ from the others', and the operations that each can be committed in.
MISMATCHES = {
    "count": WITH_EQUAL_COUNTS,
    "reduction": REDUCING,
    "operation": OPERATIONS,
    "group": OPERATIONS,
}


def pack(dtype, value):
    packed = struct.pack(LETTERS[dtype], value)
    return packed[2:] if dtype == BFLOAT16 else packed


def draw_count(rng, item_bytes, parts):
    """Every order of magnitude is as likely. Many are at or beside a power of two, where paths hand over."""
    size = 2 ** rng.uniform(2, math.log2(MAX_BYTES))
    if rng.random() < 0.6:
        return math.ceil(size / item_bytes / parts)
    return max(1, 2 ** int(math.log2(size)) // item_bytes // rng.choice([1, parts]) + rng.choice([-1, 0, 1]))


@dataclasses.dataclass(frozen=True)
class Call:
    """As all ranks know it. Ranks are numbered within the group."""

    number: int
    group: str
    ranks: int
    op: Op
    dtype: int
    reduction: int
    root: int
    count: int  # of each part
    is_uneven: bool  # for an all-to-all
    is_shared: bool  # for an all-reduce

    def part(self, sources, target=0):
        """The bytes that one source has for the target, or the reduction of several sources'."""
        count = self.count * ((sources[0] + 2 * target) % 3) // 2 if self.is_uneven else self.count
        combine = REDUCTIONS[self.reduction] if len(sources) > 1 else sum
        values = (
            combine([(item * (source + 1) + 7 * target + self.number) % PERIOD for source in sources])
            for item in range(min(count, PERIOD))
        )
        period = b"".join(pack(self.dtype, value) for value in values)
        return (period * (count // PERIOD + 1))[: count * len(pack(self.dtype, 0))]

    def inputs(self, rank):
        if self.op == Op.BARRIER or (self.op in (Op.BROADCAST, Op.SCATTER) and rank != self.root):
            return []
        is_per_rank = self.op in (Op.REDUCE_SCATTER, Op.SCATTER, Op.ALLTOALL)
        return [self.part([rank], target) for target in range(self.ranks if is_per_rank else 1)]

    def outputs(self, rank):
        everyone, is_root = range(self.ranks), rank == self.root
        match self.op:
            case Op.ALLREDUCE | Op.REDUCE if is_root or self.op == Op.ALLREDUCE:
                return [self.part(everyone)]
            case Op.ALLGATHER | Op.GATHER if is_root or self.op == Op.ALLGATHER:
                return [self.part([source]) for source in everyone]
            case Op.BROADCAST if not is_root:
                return [self.part([self.root])]
            case Op.REDUCE_SCATTER:
                return [self.part(everyone, rank)]
            case Op.SCATTER:
                return [self.part([self.root], rank)]
            case Op.ALLTOALL:
                return [self.part([source], rank) for source in everyone]
        return []


class Memory:
    """Holds these bytes, with a gap after each item if `step` is 2. `storage` is shared memory to use."""

    def __init__(self, content, item_bytes, step=1, storage=None):
        self.first_content = content
        size, letter = len(content) * step, {1: "B", 2: "H", 4: "I", 8: "Q"}[item_bytes]
        storage = storage or (ctypes.c_char * (size + item_bytes))()
        self._items = memoryview(storage).cast("B")[: size + item_bytes].cast(letter)[:-1][::step]
        if content:
            self._items[:] = memoryview(content).cast(letter)
        self.buffer = _abi.Buffer(ctypes.addressof(storage), len(content))
        if step > 1:
            self.buffer.dims = 1
            self.buffer.shape = (ctypes.c_int64 * 1)(len(self._items))
            self.buffer.strides = (ctypes.c_int64 * 1)(step * item_bytes)

    def content(self):
        return self._items.tobytes()


def describe(op, dtype, inputs, outputs, **fields):
    return _abi.Call(
        size=ctypes.sizeof(_abi.Call),
        op=op,
        type=dtype,
        inputs=(_abi.Buffer * len(inputs))(*(each.buffer for each in inputs)),
        outputs=(_abi.Buffer * len(outputs))(*(each.buffer for each in outputs)),
        input_count=len(inputs),
        output_count=len(outputs),
        **fields,
    )


class OwnCall:
    """One rank's side of a call."""

    def __init__(self, call, rank, rng, shared):
        self.call, self._expected = call, call.outputs(rank)
        item_bytes, step = len(pack(call.dtype, 0)), rng.choices([1, 2], [9, 1])[0]
        sent, blank = call.inputs(rank), [b"\xff" * len(each) for each in self._expected]
        if not call.is_uneven and rng.random() < 0.7:  # one buffer, and not one for each rank
            sent, blank = ([b"".join(parts)] if parts else [] for parts in (sent, blank))
        if call.is_shared and rng.random() < 0.9:
            self._inputs = self._outputs = [Memory(sent[0], item_bytes, storage=shared)]
        elif call.op == Op.ALLREDUCE and rng.random() < 0.7:
            self._inputs = self._outputs = [Memory(sent[0], item_bytes, step)]
        else:
            self._inputs, self._outputs = ([Memory(each, item_bytes, step) for each in side] for side in (sent, blank))

    def start(self, group, is_blocking):
        call, flags = self.call, _abi.WILL_WAIT if is_blocking else 0
        fields = {"reduction": call.reduction, "peer": call.root, "flags": flags}
        described = describe(call.op, call.dtype, self._inputs, self._outputs, **fields)
        self.operation = Operation(group, described, [self._inputs, self._outputs])
        if is_blocking:
            self.operation.wait()

    def finish(self):
        self.operation.wait()
        if b"".join(each.content() for each in self._outputs) != b"".join(self._expected):
            raise AssertionError(f"the output of {self.call} is wrong")
        if self._inputs is not self._outputs:
            self._check_unchanged(self._inputs, "its input")

    def check_unchanged(self):
        self._check_unchanged([*self._inputs, *self._outputs], "a tensor, though the ranks disagreed")

    def _check_unchanged(self, memories, what):
        if any(each.content() != each.first_content for each in memories):
            raise AssertionError(f"{self.call} has changed {what}")


def draw_groups(layout, rng):
    """The world, each pod, two ranks of the largest pod, and two sets of any ranks. Each is in a random order."""
    world = range(sum(layout))
    pods = [world[first:end] for first, end in itertools.pairwise([0, *itertools.accumulate(layout)])]
    sets = [*pods, max(pods, key=len)[-2:], *(rng.sample(world, rng.randint(2, len(world))) for _ in range(2))]
    drawn = {f"drawn {number}": rng.sample(ranks, len(ranks)) for number, ranks in enumerate(sets) if len(ranks) > 1}
    return {"all ranks": list(world), **drawn}


class RandomCollectives:
    """`settings` is the JSON from tests/soak/soak_settings.py. `folder` is one that all ranks share."""

    def __init__(self, client, settings, folder):
        settings, attempt = json.loads(settings), os.environ["GRADKEEL_ATTEMPT"]
        assert client.world_size <= MAX_RANKS
        self._client, self._is_compressed = client, settings["is_compressed"]
        self._common = random.Random(f"{settings['seed']} {attempt}")
        self._own = random.Random(f"{settings['seed']} {attempt} {client.rank}")
        self._members = draw_groups(settings["layout"], self._common)
        self._groups = {
            name: Group(client, name, ranks, TIMEOUT_MS)
            for name, ranks in self._members.items()
            if client.rank in ranks
        }
        self._shared = [client.allocate(2 * MAX_BYTES) for _ in range(MAX_AT_ONCE)]
        self._numbers = itertools.count()
        self._mismatch = ""  # the one that this rank commits in its next call that allows it
        self._mismatched_call = Path(folder, f"mismatch-{attempt}")  # its number, for the other ranks

    def connect_all(self):
        """Makes small and large calls on each group, so that later steps need no more descriptors."""
        for group, ranks in self._members.items():
            for op, count in [(Op.ALLTOALL, 1), (Op.ALLREDUCE, 1), (Op.ALLREDUCE, 2**18)]:
                self._run([Call(next(self._numbers), group, len(ranks), op, FLOAT32, SUM, 0, count, False, False)])

    def step(self, fault=""):
        """Raises AssertionError for a wrong result. A fault that is not in MISMATCHES is the caller's to commit."""
        if fault in MISMATCHES:
            self._mismatch = fault
        rng, names = self._common, list(self._members)
        self._run(
            [self._draw_call(rng.choice(names), rng.choice(OPERATIONS)) for _ in range(rng.randint(1, MAX_AT_ONCE))]
        )
        if rng.random() < 0.05:
            self._check_rounding(rng.randint(1, 5000))

    def _draw_call(self, group, op):
        rng, ranks = self._common, len(self._members[group])
        dtype = rng.choice([FLOAT32, rng.choice(list(LETTERS))])
        can_average = LETTERS[dtype] in "dfe" and ranks != 3
        reduction = rng.choice([SUM, SUM, MIN, MAX, AVERAGE if can_average else SUM]) if op in REDUCING else SUM
        parts = 1 if op in (Op.ALLREDUCE, Op.REDUCE, Op.BROADCAST) else ranks
        count = draw_count(rng, len(pack(dtype, 0)), parts)
        is_uneven, is_shared = op == Op.ALLTOALL and rng.random() < 0.3, op == Op.ALLREDUCE and rng.random() < 0.2
        root = rng.randrange(ranks)
        return Call(next(self._numbers), group, ranks, op, dtype, reduction, root, count, is_uneven, is_shared)

    def _run(self, calls):
        made = []
        try:
            for call, shared in zip(calls, self._shared, strict=False):
                if call.group in self._groups:
                    self._start(call, shared, made)
            for each in self._own.sample(made, len(made)):
                each.finish()
        except GradkeelError:
            with contextlib.suppress(FileNotFoundError):
                for each in made:
                    if str(each.call.number) == self._mismatched_call.read_text():
                        each.check_unchanged()
            raise

    def _start(self, call, shared, made):
        members, group = self._members[call.group], self._groups[call.group]
        is_mismatched = call.op in MISMATCHES.get(self._mismatch, [])
        if is_mismatched:
            self._mismatched_call.write_text(str(call.number))
            call = self._with_mismatch(call)
            if self._mismatch == "group":
                group = Group(self._client, "another", members, TIMEOUT_MS)
        made.append(OwnCall(call, members.index(self._client.rank), self._own, shared))
        made[-1].start(group, is_blocking=is_mismatched or self._own.random() < 0.5)
        if is_mismatched:
            raise AssertionError(f"{call} has succeeded, though its {self._mismatch} differs from the other ranks'")

    def _with_mismatch(self, call):
        rng = self._own
        match self._mismatch:
            case "count":  # by one, or by so much that the ranks would take different paths
                counts = {call.count + 1, draw_count(rng, len(pack(call.dtype, 0)), call.ranks)} - {call.count}
                return dataclasses.replace(call, count=rng.choice(sorted(counts)))
            case "reduction":
                return dataclasses.replace(call, reduction=MIN if call.reduction == MAX else MAX)
            case "operation":
                op = rng.choice([each for each in OPERATIONS if each != call.op])
                return dataclasses.replace(call, op=op, reduction=SUM, is_uneven=False, is_shared=False)
        return call

    def _check_rounding(self, count):
        """Sums fractions, which are rounded. The result must be near, and the same bits on every rank."""
        ranks, world = self._client.world_size, self._groups["all ranks"]
        own = array.array("f", [(item + 1) / (self._client.rank + 3) for item in range(count)])
        sums = [Memory(own.tobytes(), 4)]
        Operation(world, describe(Op.ALLREDUCE, FLOAT32, sums, sums), sums).wait()
        factor = sum(1 / (rank + 3) for rank in range(ranks))
        tolerance = (ranks + 1) * 2 ** (-8 if self._is_compressed else -24)
        for item, value in enumerate(array.array("f", sums[0].content())):
            if not math.isclose(value, (item + 1) * factor, rel_tol=tolerance):
                raise AssertionError(f"item {item} of a sum of {count} fractions is {value}, not {(item + 1) * factor}")
        checksum = struct.pack("I", zlib.crc32(sums[0].content()))
        sent, received = [Memory(checksum, 4)], [Memory(bytes(4 * ranks), 4)]
        Operation(world, describe(Op.ALLGATHER, INT32, sent, received), [sent, received]).wait()
        if received[0].content() != checksum * ranks:
            raise AssertionError(f"the ranks have different bits for a sum of {count} fractions")
