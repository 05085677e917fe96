"""`shard(group=)`, `lockstep(group=)` and rank 0's state on other ranks, on four gloo ranks on loopback."""

import json

import pytest

import stages as st
from stages.torch.lockstep import lockstep
from tests.heavy.test_lockstep import LOOPBACK_ENVIRONMENT
from tests.support.scripts import build_script, run_python

SCRIPT = """
    import json, os, sys, traceback
    from datetime import timedelta
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from stages.torch.lockstep import lockstep

    def get_error(function):
        try:
            function()
        except ValueError as error:
            return str(error)

    def run_rank(rank):
        store = dist.FileStore("store", 4)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=4, timeout=timedelta(seconds=60))
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        pair = dist.new_group([1, 3])
        numbers = st.source(range(6))
        results = {
            "mesh": list(Loader(numbers | st.shard(group=mesh["dp"]))),
            "group": list(Loader(numbers | st.shard(group=mesh.get_group("tp")))),
            "2-D": get_error(lambda: st.shard(group=mesh)),
            "both": get_error(lambda: st.shard(0, 1, group=mesh["dp"])),
            "outside": get_error(lambda: lockstep(group=pair)),
        }
        uneven = st.source(range(3 + rank))
        if rank in (1, 3):  # an iteration that the other ranks don't take part in
            results["pair"] = len(list(Loader(uneven | lockstep(group=pair))))
        results["tp"] = len(list(Loader(uneven | lockstep(group=mesh["tp"]))))
        results["world"] = len(list(Loader(uneven | lockstep())))

        filtered = st.source(range(60)) | st.shard(group=mesh["dp"]) | st.filter(lambda n: n % 4 != 1)
        pipeline = filtered | st.shuffle(3) | st.map(int, executor="process") | lockstep(group=mesh["dp"])
        with Loader(pipeline, workers=int(rank == 0)) as loader:
            steps = [(item, loader.state_dict()) for item in loader]
            states = [steps[4][1]]
            dist.broadcast_object_list(states, 0)
            loader.load_state_dict(states[0])
            results["resumed"] = [[item for item, _ in steps[5:]], list(loader)]
        with open(f"{rank}.json", "w") as file:
            json.dump(results, file)
        dist.barrier()
        dist.destroy_process_group()

    # Forked ranks import torch only once.
    process_ids = []
    for rank in range(4):
        process_ids.append(os.fork())
        if process_ids[-1] == 0:
            try:
                run_rank(rank)
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
    sys.exit(any([os.waitpid(process_id, 0)[1] for process_id in process_ids]))
"""


@pytest.fixture(scope="module")
def get_results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("groups")
    run_python("-c", build_script(SCRIPT), quiet=False, cwd=directory, **LOOPBACK_ENVIRONMENT)
    ranks = [json.loads((directory / f"{rank}.json").read_text()) for rank in range(4)]
    return lambda name: [results.get(name) for results in ranks]


def test_shard_with_group_gives_peers_same_data(get_results):
    even = [0, 2, 4]
    odd = [1, 3, 5]
    assert get_results("mesh") == [even, even, odd, odd]
    assert get_results("group") == [even, odd, even, odd]


def test_lockstep_with_group_ends_only_its_ranks(get_results):
    assert get_results("pair") == [None, 4, None, 4]
    assert get_results("tp") == [3, 3, 5, 5]
    assert get_results("world") == [3, 3, 3, 3]


def test_state_of_rank_0_resumes_all_ranks_in_lockstep(get_results):
    for expected, actual in get_results("resumed"):
        assert len(expected) == 10
        assert actual == expected


def test_invalid_group_raises(get_results):
    assert "one-dimensional" in get_results("2-D")[0]
    assert "either group" in get_results("both")[0]
    assert [message and "is not in group" in message for message in get_results("outside")] == [
        True,
        None,
    ] * 2
    for make_stage in (st.shard, lockstep):
        with pytest.raises(TypeError, match="group must be"):
            make_stage(group="dp")
