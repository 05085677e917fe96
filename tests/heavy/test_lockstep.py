"""`lockstep`, on real ranks: gloo on loopback."""

import json
import socket
from contextlib import ExitStack

import pytest

import stages as st
from pipeline import Loader
from stages.torch.lockstep import lockstep
from tests.support.execution import resume_epoch, run_epoch, save_state
from tests.support.scripts import build_script, start_python

SETUP_SCRIPT = """
    import asyncio, json, logging, os, sys
    from datetime import timedelta
    import torch
    import torch.distributed as dist
    from pipeline import StageError
    from stages.torch.device import to_torch
    from stages.torch.lockstep import lockstep

    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    rank = dist.get_rank()
    del os.environ["RANK"]  # forces `shard` to read the rank from torch.distributed

    def build_numbers(*lengths):
        return st.source(range(100)) | st.filter(lambda n: n < lengths[rank])

    def read_until_error(loader):
        items = []
        try:
            items.extend(loader)
        except StageError as error:
            items.append(str(error))
        return items
"""
SCENARIO_SCRIPT = """
    results = {"shard": list(Loader(st.source(range(6)) | st.shard()))}

    # Rank 0 keeps 20 samples and rank 1 keeps 12, in an order that changes with the epoch.
    filtered = st.source(range(40)) | st.shard() | st.shuffle() | st.filter(lambda n: n % 2 == 0 or n < 24)
    batches = filtered | st.batch(2) | lockstep() | to_torch() | st.prefetch(4)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    results["epochs"] = []
    results["inner"] = []
    with Loader(batches) as loader, Loader(build_numbers(2, 3) | lockstep()) as inner:
        for _ in range(3):
            results["epochs"].append([])
            for batch in loader:
                optimizer.zero_grad()
                model(batch[:, None].float()).square().mean().backward()
                optimizer.step()
                results["epochs"][-1].append(batch.tolist())
                if (loader.epoch, loader.position) == (1, 2):
                    state = json.dumps(loader.state_dict())
                    results["inner"] = list(inner)
    results["weight"] = model.module.weight.item()
    with Loader(batches) as loader:
        loader.load_state_dict(json.loads(state))
        results["resumed"] = [[batch.tolist() for batch in loader] for _ in range(2)]

    results["empty"] = list(Loader(build_numbers(5, 0) | lockstep()))
    results["equal"] = list(Loader(build_numbers(3, 3) | st.prefetch(0) | lockstep()))
    results["before filter"] = list(Loader(st.source(range(9)) | lockstep() | st.filter(lambda n: n < 2 + rank)))
    results["peek"] = (build_numbers(3, 1) | lockstep()).peek(5) if rank == 0 else None
    try:
        len(Loader(st.source(range(9)) | lockstep()))
    except TypeError as error:
        results["len"] = str(error)

    with Loader(build_numbers(50, 60) | lockstep()) as loader:
        list(loader)
        results["stats"] = str(loader.stats())

    store = dist.group.WORLD.get_group_store()
    key_count = store.num_keys()
    results["long"] = sum(1 for _ in Loader(st.source(range(500 + rank)) | lockstep())), store.num_keys() - key_count

    fail_on_rank_1 = st.map(lambda n: n if (n, rank) != (3, 1) else 1 / 0)
    results["error"] = read_until_error(Loader(build_numbers(9, 9) | fail_on_rank_1 | lockstep()))

    results["warnings"] = []
    logging.getLogger("headrace").addFilter(lambda record: results["warnings"].append(record.getMessage()))
    for name, breaking_ranks in {"one breaks": [1], "all break": [0, 1]}.items():
        with Loader(build_numbers(9, 7) | lockstep() | st.prefetch(5)) as loader:
            step_count = 0
            for _ in loader:
                dist.all_reduce(torch.ones(1))
                step_count += 1
                if step_count == 3 and rank in breaking_ranks:
                    break
            dist.barrier()
            results[name] = step_count, len(list(loader))

    async def cancel_pending_wait():
        async with Loader(build_numbers(4, 6) | lockstep()) as loader:
            full_epoch = [n async for n in loader]
            if rank == 0:  # rank 1 is at the barrier, so only cancellation can end this wait
                waiter = asyncio.ensure_future(anext(aiter(loader)))
                done, _ = await asyncio.wait([waiter], timeout=0.2)
                waiter.cancel()
                await loader.aclose()
                dist.barrier()
                return full_epoch, list(done)
            dist.barrier()
            return full_epoch, [n async for n in loader]

    results["async"] = asyncio.run(cancel_pending_wait())

    if rank == 1:
        dist.barrier()
    results["timeout"] = read_until_error(Loader(build_numbers(3, 3) | lockstep(timeout=0.3)))
    if rank == 0:
        dist.barrier()

    with open(f"{rank}.json", "w") as file:
        json.dump(results, file)
    dist.destroy_process_group()
"""
KILLED_RANK_SCRIPT = """
    killed_rank = int(sys.argv[1])
    step_count = 0
    dist.barrier()
    try:
        for _ in Loader(build_numbers(5, 9) | lockstep(timeout=3)):
            step_count += 1
            if step_count == 3 and rank == killed_rank:
                os.kill(os.getpid(), 9)
    except StageError as error:
        print(error)
    print("steps", step_count)
"""
LOOPBACK_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


@pytest.fixture(scope="module")
def get_results(tmp_path_factory):
    """Run the scenarios on two ranks under torchrun. Return a function from scenario name to per-rank results."""
    directory = tmp_path_factory.mktemp("ranks")
    (directory / "train.py").write_text(build_script(SETUP_SCRIPT + SCENARIO_SCRIPT))
    arguments = [
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={find_free_port()}",
        "train.py",
    ]
    with start_python(
        "-m", "torch.distributed.run", *arguments, cwd=directory, **LOOPBACK_ENVIRONMENT
    ) as torchrun:
        try:
            output = "".join(torchrun.communicate(timeout=100))
        finally:
            torchrun.terminate()  # torchrun then terminates its ranks
            torchrun.wait()
    assert torchrun.returncode == 0, output
    ranks = [json.loads((directory / f"{rank}.json").read_text()) for rank in range(2)]
    return lambda name: [rank[name] for rank in ranks]


def test_shard_without_rank_variable_reads_torch_rank(get_results):
    assert get_results("shard") == [[0, 2, 4], [1, 3, 5]]


def test_lockstep_unequal_ranks_under_ddp_stop_at_same_step(get_results):
    longer, shorter = get_results("epochs")
    assert list(map(len, longer + shorter)) == [6] * 6
    assert longer[0] != longer[1]
    assert all(sorted(n for batch in batches for n in batch) == list(range(1, 24, 2)) for batches in shorter)
    assert len(set(get_results("weight"))) == 1


def test_lockstep_nested_loader_runs_inside_outer_epoch(get_results):
    assert get_results("inner") == [[0, 1]] * 2


def test_lockstep_resume_yields_remaining_batches(get_results):
    assert get_results("resumed") == [[epochs[1][2:], epochs[2]] for epochs in get_results("epochs")]


def test_lockstep_empty_or_equal_ranks_yield_minimum_length(get_results):
    assert get_results("empty") == [[], []]
    assert get_results("equal") == [[0, 1, 2]] * 2


def test_lockstep_before_filter_counts_delivered_items(get_results):
    assert get_results("before filter") == [[0, 1]] * 2


def test_lockstep_peek_runs_on_one_rank_and_len_raises(get_results):
    assert get_results("peek")[0] == [0, 1, 2]
    assert "no len()" in get_results("len")[0]


def test_lockstep_stats_name_slowest_rank_as_bottleneck(get_results):
    assert "It waits for the slowest rank" in get_results("stats")[0]


def test_lockstep_long_epoch_keeps_store_bounded(get_results):
    assert all(step_count == 500 and key_count < 20 for step_count, key_count in get_results("long"))


def test_lockstep_error_reaches_every_rank_at_same_step(get_results):
    other, failing = get_results("error")
    assert other[:-1] == failing[:-1] == [0, 1, 2]
    assert "on sample 3: ZeroDivisionError" in failing[-1]
    assert "rank 1 failed" in other[-1]
    assert failing[-1] in other[-1]


def test_lockstep_break_stops_all_ranks_and_next_epoch_is_complete(get_results):
    assert get_results("one breaks") == get_results("all break") == [[3, 7]] * 2
    assert get_results("warnings")[0] == ["lockstep ends the epoch early, because rank 1 left its loop"]


def test_lockstep_async_wait_is_nonblocking_and_cancellable(get_results):
    assert get_results("async") == [[[0, 1, 2, 3], []]] * 2


def test_lockstep_absent_rank_times_out_on_all_ranks(get_results):
    assert all("rank 0 waited 0.3 s" in error for (error,) in get_results("timeout"))


@pytest.mark.parametrize("killed_rank", ["-1", "0", "1"], ids=["none", "store server", "store client"])
def test_lockstep_killed_rank_without_launcher_raises_on_survivor(killed_rank):
    environment = LOOPBACK_ENVIRONMENT | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": find_free_port(),
        "WORLD_SIZE": "2",
    }
    script = build_script(SETUP_SCRIPT + KILLED_RANK_SCRIPT)
    with ExitStack() as stack:
        ranks = {
            rank: stack.enter_context(start_python("-c", script, killed_rank, RANK=rank, **environment))
            for rank in "01"
        }
        output = {rank: process.communicate(timeout=60) for rank, process in ranks.items()}
    for rank in ranks.keys() - {killed_rank}:
        stdout, stderr = output[rank]
        assert ranks[rank].returncode == 0, stderr
        if killed_rank == "-1":
            assert stdout == "steps 5\n"
        else:  # the store server may exit before the last step's result is read
            assert stdout.startswith("lockstep failed"), stdout
            assert stdout.endswith(("steps 3\n", "steps 2\n"))


def test_lockstep_without_process_group_changes_nothing():
    noise = st.random_map(lambda n, rng: n + rng.random())
    without_lockstep, with_lockstep = (
        st.source(range(9)) | stage | st.shuffle() | noise for stage in (st.skip(0), st.skip(0) | lockstep())
    )
    full_epoch = run_epoch(without_lockstep)
    with Loader(with_lockstep) as loader:
        assert len(loader) == 9
        assert list(loader) == full_epoch
        assert "lockstep" in loader.explain()
        assert "lockstep" in str(loader.stats())
        loader.set_epoch(0)
        next(iter(loader))
        assert resume_epoch(without_lockstep, save_state(loader)) == full_epoch[1:]


@pytest.mark.parametrize(("timeout", "error"), [(0, ValueError), ("1", TypeError)])
def test_lockstep_invalid_timeout_raises(timeout, error):
    with pytest.raises(error, match="timeout"):
        lockstep(timeout)
