"""KVStore in Python. tests/trainer/client/store_test.cc tests its data path on both backends."""

import os
import re
import signal
import urllib.request

import pytest
import torch
import torch.distributed as dist

from gradkeel.torch import KVStore, Shard


def own_metric(name, rank, holder=""):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(os.environ["GRADKEEL_METRICS_URL"]) as page:
        return float(re.search(rf'^{name}{{.*{holder}.*rank="{rank}".*}} (\S+)$', page.read().decode(), re.M)[1])


def test_a_call_takes_one_key_or_many_as_strings_or_integers(on_every_rank):
    @on_every_rank
    def _(rank, size):
        store = KVStore()
        store.init(3, torch.full((2, 3), rank + 1.0))
        store.init(["3", ""], [torch.tensor(rank + 7), torch.empty(0)])
        store.init({"w": torch.arange(9000.0) + rank})
        assert store.pull(3).tolist() == [[1] * 3] * 2
        assert [each.tolist() for each in store.pull(["3", ""])] == [7, []]
        out = {"w": torch.empty(9000)}
        assert store.pull(out) is out
        assert out["w"].equal(torch.arange(9000.0))

        store.push({3: torch.ones(2, 3), "3": torch.tensor(2)})
        assert store.pull("3", out=torch.tensor(0)) == 2 * size
        gradient, total = torch.ones(9000), torch.empty(9000)
        assert store.pushpull("w", gradient, out=total) is total
        assert (gradient.unique().item(), total.unique().item()) == (1, size)
        assert store.pushpull(["w"], [gradient])[0] is gradient
        assert store.pushpull({"w": gradient}, out=out)["w"].eq(size * size).all()
        assert store.pull(3).eq(size).all()


def test_values_may_have_any_type_and_strides(on_every_rank):
    @on_every_rank
    def _(rank, size):
        types = [torch.bfloat16, torch.float16, torch.float64, torch.complex64, torch.int8, torch.int64]
        values = {str(each): (torch.arange(7000) % 5).view(70, 100).to(each).t() for each in types}
        store = KVStore()
        store.init({**values, "moved": torch.arange(3000).to(torch.uint32)})
        sums = store.pushpull(values, out={name: torch.empty_like(each) for name, each in values.items()})
        assert all(sums[name].equal(each * size) for name, each in values.items())
        assert store.pull("moved").tolist() == list(range(3000))
        with pytest.raises(ValueError, match="sum has no meaning"):
            store.push("moved", store.pull("moved"))


def test_owners_follow_the_keywords_and_the_group(ranks_on):
    @ranks_on(3).run
    def _(rank, size):
        def owners(**options):
            store = KVStore(**options)
            store.init("w", torch.full((9600,), float(rank)))
            assert store.owners(["w"]) == [store.owners("w")]
            return store.owners("w"), store.pull("w")[0]

        assert owners()[0] == [Shard(0, 0, 3200), Shard(1, 3200, 3200), Shard(2, 6400, 3200)]
        assert owners(policy="whole", exclude=[0])[0] == [Shard(1, 0, 9600)]
        assert owners(ranks=[2])[0] == [Shard(2, 0, 9600)]
        assert owners(reserved={0: "1Mi", 1: 12800})[0] == [Shard(2, 0, 6400), Shard(1, 6400, 3200)]
        ends = dist.new_group([1, 2])
        if rank > 0:
            assert owners(group=ends) == ([Shard(1, 0, 4800), Shard(2, 4800, 4800)], 1)
            with pytest.raises(ValueError, match="none of these ranks may own"):
                owners(group=ends, ranks=[0])
        for options, cause in [
            ({"exclude": range(3)}, "names every rank"),
            ({"ranks": [3]}, "there is no rank 3"),
            ({"ranks": 1}, "must be a list"),
            ({"policy": "level"}, "must be balanced, whole or pinned"),
            ({"reserved": {0: "lots"}}, "is not a size"),
        ]:
            with pytest.raises(ValueError, match=f"on rank 1: .*{cause}"):
                KVStore(**(options if rank == 1 else {}))
        assert len(owners()[0]) == 3


def test_one_ranks_bad_arguments_raise_on_all_and_change_nothing(on_every_rank):
    @on_every_rank
    def _(rank, size):
        store = KVStore()
        store.init("w", torch.ones(2, 3))
        good = ("w", torch.zeros(2, 3))
        for bad, cause in [
            (("v", good[1]), 'key "v" is unknown'),
            (("w", torch.zeros(3, 2)), r"is float32 \[2, 3\], not float32 \[3, 2\]"),
            (("w", good[1].double()), "not float64"),
            (("w", good[1].to_sparse()), "sparse"),
            (("w", 5), "needs a tensor"),
            ((1.5, good[1]), "a string or a 64-bit integer"),
            ((["w", "w"], [good[1]] * 2), "given twice"),
            ((torch.tensor(1), good[1]), "key 1 is unknown"),
            (((1 / 0 for _ in "w"), [good[1]]), "ZeroDivisionError"),
            ((["w"], good[1]), "a list of as many"),
        ]:
            with pytest.raises(ValueError, match=f"on rank 1: .*{cause}"):
                store.push(*(bad if rank == 1 else good))
        with pytest.raises(ValueError, match="on rank 1: key 4 is unknown"):
            store.pull(4 if rank == 1 else "w")
        with pytest.raises(ValueError, match="ranks disagree"):
            store.init(f"key of rank {rank}", torch.ones(1))
        with pytest.raises(ValueError, match="with the placement whole"):
            KVStore(policy="whole" if rank == 1 else None).init("w", torch.ones(1))
        assert store.pull("w").eq(1).all()


def test_small_keys_share_collectives_and_only_owners_hold_memory(ranks_on):
    @ranks_on(3).run
    def _(rank, size):
        def held():
            return own_metric("gradkeel_device_memory_bytes", rank, "aggregation")

        before = held()
        store = KVStore(exclude=[0])
        values = {key: torch.ones(500) for key in range(2000)}
        store.init(values)
        store.pushpull(values)
        assert all(each.eq(size).all() for each in values.values())
        share = 0 if rank == 0 else 2_000_000
        assert own_metric("gradkeel_aggregation_owned_bytes", rank) == share
        assert held() - before == pytest.approx(share, abs=16384)
        calls = 'gradkeel_collective_duration_seconds_count(?=.*op="reduce")'
        counted = own_metric(calls, rank)
        store.push(values)
        assert own_metric(calls, rank) == counted + 2


def test_autograd_notices_a_pull_into_what_it_has_saved(on_every_rank):
    @on_every_rank
    def _(rank, size):
        store, weight = KVStore(), torch.ones(1, requires_grad=True)
        store.init(torch.arange(5, 6), [torch.tensor([5.0])])
        assert store.pull(5) == 5
        loss = (weight * weight).sum()
        store.pull(5, out=weight)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_signal_handler_runs_while_a_call_waits_for_another_rank(ranks_on):
    @ranks_on(3).run
    def _(rank, size):
        store = KVStore()
        if rank == 0:
            signal.signal(signal.SIGALRM, lambda *_: dist.send(torch.ones(1), 1))
            signal.setitimer(signal.ITIMER_REAL, 0.2)
        if rank == 1:
            dist.recv(torch.empty(1), 0)
        store.init("w", torch.ones(1))
        assert store.pull("w") == 1


def test_a_value_beyond_the_sidecars_memory_is_refused(ranks_on):
    @ranks_on(3).run
    def _(rank, size):
        with pytest.raises(ValueError, match="on rank 2: out of memory: its share needs 4398046511104 bytes"):
            KVStore(ranks=[2]).init("w", torch.ones(1).expand(1 << 40))
