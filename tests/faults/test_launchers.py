"""Ranks, worker counts and memory limits under launchers and control groups."""

import os
import sys
from types import SimpleNamespace

import pytest

import stages as st
from pipeline import Loader
from pipeline.util import cgroups
from pipeline.util.system_resources import get_available_memory, get_default_worker_count
from tests.support.scripts import build_script, run_python

GIB = 2**30


@pytest.fixture
def set_variables(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("RANK", "WORLD_", "LOCAL_", "OMPI_", "PMI_", "MPI_", "SLURM_")):
            monkeypatch.delenv(name)

    def set_variables(assignments):
        for assignment in assignments.split():
            monkeypatch.setenv(*assignment.split("="))

    return set_variables


@pytest.fixture
def write_cgroup_files(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP_PATH", tmp_path / "membership")

    def write_cgroup_files(contents_by_name):
        for name, content in contents_by_name.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)

    return write_cgroup_files


def simulate_cpus(monkeypatch, machine_count, affinity_count):
    monkeypatch.setattr(os, "cpu_count", lambda: machine_count)
    monkeypatch.setattr(os, "process_cpu_count", lambda: affinity_count)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("SLURM_STEP_ID=4294967290 SLURM_PROCID=0", range(8)),
        ("SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", range(8)),
        ("SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2", range(1, 8, 2)),
    ],
    ids=["salloc shell", "srun -n 1", "srun -n 2"],
)
def test_shard_in_allocation_of_eight_tasks_counts_only_step_tasks(set_variables, variables, expected):
    set_variables(f"SLURM_JOB_ID=7 SLURM_NTASKS=8 {variables}")
    assert list(Loader(st.source(range(8)) | st.shard())) == list(expected)


@pytest.mark.parametrize(
    ("variables", "affinity_count", "expected"),
    [
        ("", 64, 64),
        ("", 4, 4),
        ("LOCAL_WORLD_SIZE=8", 64, 8),
        ("LOCAL_WORLD_SIZE=8", 8, 8),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=8", 1, 1),
        ("LOCAL_RANK=3 NODE_RANK=0 WORLD_SIZE=8", 64, 8),
        ("SLURM_STEP_ID=0 SLURM_STEP_TASKS_PER_NODE=8", 64, 8),
        ("SLURM_STEP_ID=0 SLURM_STEP_TASKS_PER_NODE=8 SLURM_CPUS_ON_NODE=64", 8, 8),
        ("SLURM_STEP_ID=0 SLURM_STEP_TASKS_PER_NODE=8(x2),4 SLURM_NODEID=2 SLURM_CPUS_ON_NODE=32", 32, 8),
    ],
)
@pytest.mark.usefixtures("write_cgroup_files")
def test_default_worker_count_under_launcher_is_share_of_machine(
    monkeypatch, set_variables, variables, affinity_count, expected
):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    simulate_cpus(monkeypatch, 64, affinity_count)
    set_variables(variables)
    assert get_default_worker_count() == expected


@pytest.mark.usefixtures("write_cgroup_files")
def test_default_worker_count_uses_variables_that_lightning_sets_later(monkeypatch, set_variables):
    simulate_cpus(monkeypatch, 64, 64)
    loader = Loader(st.source(range(8)) | st.map(abs, executor="process"))
    set_variables("LOCAL_RANK=0 WORLD_SIZE=32")
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=SimpleNamespace(device_count=lambda: 8)))
    assert "process x8 " in loader.explain()


@pytest.mark.parametrize(
    "files",
    [
        {"membership": "0::/job/rank", "job/cpu.max": "1600000 100000"},
        {"membership": "0::/job", "job/cpuset.cpus.effective": "0-7,16-22,40"},
        {
            "membership": "3:cpu,cpuacct:/job",
            "cpu/job/cpu.cfs_quota_us": "1600",
            "cpu/job/cpu.cfs_period_us": "100",
        },
    ],
    ids=["v2 quota", "cpuset", "v1 quota"],
)
def test_default_worker_count_divides_cgroup_limit(monkeypatch, set_variables, write_cgroup_files, files):
    simulate_cpus(monkeypatch, 64, 16)
    set_variables("LOCAL_WORLD_SIZE=2")
    write_cgroup_files(files)
    assert get_default_worker_count() == 8


@pytest.mark.parametrize(
    "files",
    [
        {
            "membership": "0::/job",
            "job/memory.max": f"{GIB}",
            "job/memory.stat": f"anon {GIB}\nfile 5\nshmem 0",
        },
        {
            "membership": "0::/\n4:memory:/job/step",
            "memory/job/memory.limit_in_bytes": f"{GIB}",
            "memory/job/memory.stat": f"cache 5\ntotal_rss {GIB // 2}\ntotal_shmem {GIB // 2}",
        },
    ],
    ids=["v2", "v1"],
)
def test_available_memory_in_full_cgroup_is_negative(write_cgroup_files, files):
    write_cgroup_files(files)
    assert get_available_memory(0) == pytest.approx(-0.2 * GIB)


def test_worker_environment_limits_opencv_threads():
    pipeline = st.source(["OPENCV_FOR_THREADS_NUM"]) | st.map(os.getenv, executor="process")
    with Loader(pipeline, workers=1) as loader:
        assert list(loader) == ["1"]


@pytest.mark.slow
def test_workers_with_over_1024_open_descriptors_start():
    script = """
        import os, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        for _ in range(1200):
            os.dup(0)
        print(list(Loader(st.source([-4, -5]) | st.map(abs, executor="process"), workers=1)))
    """
    assert run_python("-c", build_script(script)) == "[4, 5]\n"
