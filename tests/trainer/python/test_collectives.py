"""Every collective, called as a user calls it, against plain arithmetic."""

import functools
import operator

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.testing import assert_close

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
COMPLEX = [torch.complex128, torch.complex64]
COUNT = 70_001  # more than one step of most types, and a whole number of no vector
ARITHMETIC = {
    "SUM": (operator.add, [*FLOATS, *INTEGERS, *COMPLEX, torch.bool]),
    "AVG": (operator.add, [*FLOATS, *INTEGERS, *COMPLEX]),
    "PREMUL_SUM": (operator.add, [*FLOATS, *INTEGERS, *COMPLEX]),
    "PRODUCT": (operator.mul, [*FLOATS, *INTEGERS, *COMPLEX, torch.bool]),
    "MIN": (torch.minimum, [*FLOATS, *INTEGERS, torch.bool]),
    "MAX": (torch.maximum, [*FLOATS, *INTEGERS, torch.bool]),
    "BAND": (operator.and_, [*INTEGERS, torch.bool]),
    "BOR": (operator.or_, [*INTEGERS, torch.bool]),
    "BXOR": (operator.xor, [*INTEGERS, torch.bool]),
}


def data(seed, count=COUNT, dtype=torch.float32):
    """Small whole numbers, whose sums and products are exact before the last rounding."""
    real, imaginary = torch.randint(-20, 21, (2, count), generator=torch.Generator().manual_seed(seed))
    if dtype == torch.bool:
        return real > 0
    return (real + 1j * imaginary if dtype.is_complex else real).to(dtype)


def expected(name, tensors):
    dtype = tensors[0].dtype
    wide = torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else torch.int64
    values = [each.to(dtype if dtype == torch.bool else wide) for each in tensors]
    if name == "PREMUL_SUM":
        values = [each * (rank + 2) for rank, each in enumerate(values)]
    result = functools.reduce(ARITHMETIC[name][0], values)
    if name == "AVG":
        result = result.div(len(values), rounding_mode="trunc" if wide == torch.int64 else None)
    return result.to(dtype)


def assert_same(actual, wanted):
    assert_close(actual, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ARITHMETIC)
def test_reductions_of_every_type_match_plain_arithmetic(on_every_rank, name):
    @on_every_rank
    def _(rank, size):
        op = dist._make_nccl_premul_sum(float(rank + 2)) if name == "PREMUL_SUM" else getattr(ReduceOp, name)
        for dtype in ARITHMETIC[name][1]:
            inputs = [data(each, COUNT * size, dtype) for each in range(size)]
            wanted = expected(name, inputs)
            check = assert_close if dtype.is_complex else assert_same

            # The group's own method, since torch.distributed.all_reduce refuses a complex product itself.
            tensor, options = inputs[rank].clone(), dist.AllreduceOptions()
            options.reduceOp = op
            dist.group.WORLD.allreduce([tensor], options).wait()
            check(tensor, wanted)

            tensor = inputs[rank].clone()
            dist.reduce(tensor, 1, op)
            check(tensor, wanted if rank == 1 else inputs[rank])

            part = torch.empty(COUNT, dtype=dtype)
            dist.reduce_scatter_single(part, inputs[rank], op)
            check(part, wanted.chunk(size)[rank])


def test_half_precision_sums_accumulate_in_float32(on_every_rank):
    @on_every_rank
    def _(rank, size):
        for dtype in (torch.float16, torch.bfloat16):
            # Every partial sum is exact in float32, and hardly any in half precision.
            inputs = [(data(each) * 37 + data(each + 9) / 16).to(dtype) for each in range(size)]
            tensor = inputs[rank].clone()
            dist.all_reduce(tensor)
            assert_same(tensor, sum(each.float() for each in inputs).to(dtype))
        large = torch.tensor([60000.0], dtype=torch.float16)
        dist.all_reduce(large, ReduceOp.AVG)
        assert large.item() == 60000


def test_infinities_and_nans_come_through(on_every_rank):
    @on_every_rank
    def _(rank, size):
        inf, nan = float("inf"), float("nan")
        rows = [[inf, inf, nan, 1], *[[1, 1, 1, 1]] * (size - 2), [1, -inf, 1, nan]]
        for dtype in FLOATS:
            for name in ("SUM", "AVG", "PRODUCT", "MIN", "MAX"):
                tensor = torch.tensor(rows[rank], dtype=dtype)
                dist.all_reduce(tensor, getattr(ReduceOp, name))
                assert_same(tensor, expected(name, torch.tensor(rows, dtype=dtype)))


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bool, torch.complex64, torch.float8_e4m3fn, torch.uint32], ids=str
)
@pytest.mark.parametrize("count", [0, COUNT])
def test_data_of_any_type_can_be_moved(on_every_rank, dtype, count):
    @on_every_rank
    def _(rank, size):
        def part(source, target=0):
            return data(10 * source + target, count, torch.int32).abs().to(dtype)

        def blanks():
            return [part(99) for _ in range(size)]

        def check(tensors, wanted):
            assert [each.view(torch.uint8).numpy().tobytes() for each in tensors] == [
                each.view(torch.uint8).numpy().tobytes() for each in wanted
            ]

        tensor = part(rank)
        dist.broadcast(tensor, size - 1)
        check([tensor], [part(size - 1)])

        from_all = [part(each) for each in range(size)]
        dist.all_gather(gathered := blanks(), part(rank))
        check(gathered, from_all)
        dist.all_gather_single(flat := torch.cat(blanks()), part(rank))
        check([flat], [torch.cat(from_all)])
        dist.gather(part(rank), gathered := blanks() if rank == 1 else None, dst=1)
        check(gathered or from_all, from_all)

        outgoing = [part(rank, each) for each in range(size)]
        dist.scatter(tensor, outgoing if rank == 1 else None, src=1)
        check([tensor], [part(1, rank)])
        dist.all_to_all(incoming := blanks(), outgoing)
        check(incoming, [part(each, rank) for each in range(size)])
        dist.all_to_all_single(flat, torch.cat(outgoing))
        check([flat], [torch.cat(incoming)])

        sent = dist.isend(part(rank), (rank + 1) % size)
        dist.recv(tensor, (rank - 1) % size)
        sent.wait()
        check([tensor], [part((rank - 1) % size)])


def test_all_to_all_takes_unequal_splits(on_every_rank):
    @on_every_rank
    def _(rank, size):
        def rows(source, target):
            return torch.full((source * target * 9000, 3), 10.0 * source + target)

        outgoing, incoming = [rows(rank, each) for each in range(size)], [rows(each, rank) for each in range(size)]
        output = torch.empty_like(torch.cat(incoming))
        dist.all_to_all_single(output, torch.cat(outgoing), [*map(len, incoming)], [*map(len, outgoing)])
        assert_same(output, torch.cat(incoming))


def test_lists_of_tensors_and_coalesced_calls_give_each_result(on_every_rank):
    @on_every_rank
    def _(rank, size):
        output = torch.empty(2)
        dist.reduce_scatter(output, [torch.full((2,), float(rank * each)) for each in range(size)])
        assert output.tolist() == [rank * sum(range(size))] * 2

        first, second = torch.ones(2), torch.full((3,), 2.0)
        with dist._coalescing_manager(device=torch.device("cpu")):
            dist.all_reduce(first)
            dist.all_reduce(second)
        assert (first.tolist(), second.tolist()) == ([size] * 2, [2 * size] * 3)

        outputs = [[torch.empty(1), torch.empty(2)] for _ in range(size)]
        dist.all_gather_coalesced(outputs, [torch.full((1,), 1.0 * rank), torch.full((2,), -1.0 * rank)])
        assert [torch.cat(row).tolist() for row in outputs] == [[each, -each, -each] for each in range(size)]


def test_views_are_reduced_where_they_lie(on_every_rank):
    @on_every_rank
    def _(rank, size):
        def block(seed):
            return data(seed, 8 * 30 * 40 * 50).reshape(8, 30, 40, 50)

        for view in (
            lambda x: x.permute(3, 1, 0, 2),
            lambda x: x[::2, 1:, :, 3:40],
            lambda x: x[..., 7],
            lambda x: x[1, 2, 3, 4],
        ):
            whole, wanted = block(rank), block(rank)
            address = whole.data_ptr()
            dist.all_reduce(view(whole))
            view(wanted).copy_(sum(view(block(each)) for each in range(size)))
            assert_same(whole, wanted)
            assert whole.data_ptr() == address

        # Ranks need not lay a tensor out alike.
        grid = torch.arange(6.0).reshape(2, 3)
        dist.all_reduce(mine := grid.t().contiguous().t() if rank == 0 else grid.clone())
        assert_same(mine, grid * size)

        columns = torch.empty(4, size)
        dist.all_gather(list(columns.unbind(1)), torch.tensor(float(rank)).expand(4))
        assert columns.tolist() == [list(range(size))] * 4


def test_complex_half_is_summed(on_every_rank):
    @on_every_rank
    def _(rank, size):
        parts = torch.tensor([[1.0, rank]], dtype=torch.float16)
        dist.group.WORLD.allreduce([torch.view_as_complex(parts)]).wait()
        assert parts.tolist() == [[size, sum(range(size))]]


def test_python_objects_can_be_gathered_scattered_and_sent(on_every_rank):
    @on_every_rank
    def _(rank, size):
        dist.all_gather_object(from_all := [None] * size, {"rank": "x" * rank})
        assert from_all == [{"rank": "x" * each} for each in range(size)]
        dist.broadcast_object_list(items := [rank, str(rank)], src=2)
        assert items == [2, "2"]
        dist.gather_object(rank, gathered := [None] * size if rank == 0 else None)
        assert gathered == (list(range(size)) if rank == 0 else None)
        dist.scatter_object_list(own := [None], [(each, rank) for each in range(size)], src=1)
        assert own == [(rank, 1)]
        if rank == 0:
            dist.send_object_list(["hello"], dst=2)
        elif rank == 2:
            assert dist.recv_object_list(own, src=0) == 0
            assert own == ["hello"]


def test_a_new_group_includes_only_its_members(on_every_rank):
    @on_every_rank
    def _(rank, size):
        for members in ([0, 2], [1, 2], [1], list(range(size))):
            group = dist.new_group(members)
            if rank not in members:
                continue
            assert dist.get_backend(group) == "gradkeel"
            dist.all_reduce(total := torch.tensor([rank]), group=group)
            assert total.item() == sum(members)
            dist.broadcast(last := torch.tensor([rank]), members[-1], group)
            assert last.item() == members[-1]
            dist.barrier(group)
            dist.destroy_process_group(group)


def test_batched_receives_and_sends_pass_data_round_a_ring(on_every_rank):
    @on_every_rank
    def _(rank, size):
        left, right = (rank - 1) % size, (rank + 1) % size
        incoming = torch.empty(300, 400).t()
        steps = [
            dist.P2POp(dist.irecv, incoming, left),
            dist.P2POp(dist.isend, data(rank, 120_000).view(400, 300), right),
        ]
        for work in dist.batch_isend_irecv(steps):
            work.wait()
        assert_same(incoming, data(left, 120_000).view(400, 300))


def test_every_rank_and_every_run_gets_the_same_bits(tmp_path_factory, ranks_on):
    def noisy_sum(rank, size):
        tensor = torch.randn(1_000_003, generator=torch.Generator().manual_seed(rank))
        dist.all_reduce(tensor)
        return tensor.numpy().tobytes()

    first = ranks_on(1, 2, 1)
    results = first.run(noisy_sum)
    first.broken = True  # so that the second run has new processes
    assert len({*results, *ranks_on(1, 2, 1).run(noisy_sum)}) == 1


def test_bad_arguments_are_refused_and_the_job_goes_on(on_every_rank):
    @on_every_rank
    def _(rank, size):
        one = torch.ones(1)
        for message, call in {
            "bitwise and has no meaning for float32": lambda: dist.all_reduce(one, ReduceOp.BAND),
            "can be moved but not reduced": lambda: dist.all_reduce(one.to(torch.float8_e5m2)),
            "sparse ones only in all_reduce": lambda: dist.broadcast(one.to_sparse(), 0),
            "can only be summed": lambda: dist.all_reduce(one.to_sparse(), ReduceOp.MAX),
            "sparse tensors must be alike": lambda: dist.all_reduce(torch.ones(1 + rank).to_sparse()),
            "one is on meta": lambda: dist.all_reduce(one.to("meta")),
            "expanded tensor": lambda: dist.all_reduce(one.expand(3)),
            "tensors of one type": lambda: dist.all_gather_single(torch.empty(size, dtype=torch.int32), one),
            "must have the same size": lambda: dist.all_gather_single(torch.empty(2 * size), one),
            "pass as many tensors": lambda: dist.all_gather([torch.empty(size)], one),
            "cannot share the rows": lambda: dist.all_to_all_single(torch.empty(1, size), torch.empty(1, size)),
        }.items():
            with pytest.raises(ValueError, match=message):
                call()
        dist.all_reduce(one)
        assert one.item() == size
