"""Programs that start and stop a Ray cluster, under the full resource leak check."""

import os
import signal
import tempfile

import pytest

from tests.support.scripts import build_script, run_python, start_python

PIPELINE_SCRIPT = "pipeline = st.source(range(6), executor='ray') | st.map(lambda x: -x)\n"


@pytest.fixture
def ray_environment(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:  # Ray's Unix socket paths must be short
        yield {"RAY_TMPDIR": directory, "RAY_AUTH_TOKEN": "tests"}


def test_local_cluster_binds_loopback_and_stops_with_last_loader(ray_environment):
    script = """
        import ipaddress, psutil, random, ray
        state = random.getstate()
        first = Loader(pipeline)
        second = Loader(pipeline)
        assert list(first) == list(second) == [0, -1, -2, -3, -4, -5]
        assert random.getstate() == state
        first.close()
        assert len(list(second)) == 6
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        connections = [connection for process in processes for connection in process.net_connections()]
        endpoints = [address for connection in connections for address in (connection.laddr, connection.raddr)]
        addresses = [address.ip for address in endpoints if address]
        assert addresses and all(ipaddress.ip_address(address).is_loopback for address in addresses), addresses
        assert not any("dashboard.py" in " ".join(process.cmdline()) for process in processes[1:])
        second.close()
        assert not ray.is_initialized() and not psutil.Process().children()
        unclosed = Loader(pipeline)
        print(len(list(unclosed)))
    """
    assert run_python("-c", build_script(PIPELINE_SCRIPT) + build_script(script), **ray_environment) == "6\n"


def test_local_cluster_stops_when_driver_is_killed(ray_environment):
    script = "for item in Loader(pipeline | st.repeat()): print(item, flush=True)"
    with start_python("-c", build_script(PIPELINE_SCRIPT + script), **ray_environment) as process:
        assert process.stdout.readline() == "0\n"
        os.kill(process.pid, signal.SIGKILL)


def test_user_cluster_without_free_cpu_is_reported_and_left_running(ray_environment):
    script = """
        import logging, os
        from pipeline import StageError
        from pipeline.executors.ray import handles as ray_handles, head as ray_head
        from pipeline.executors.ray._compat import disable_api_server
        os.environ.update(ray_head.ENVIRONMENT_VARIABLES)
        import ray
        disable_api_server()
        ray.init("local", num_cpus=1, logging_level="ERROR", **ray_head.NODE_OPTIONS)
        placement_group = ray.util.placement_group([{"CPU": 1}])
        ray.get(placement_group.ready())

        class ReleaseCpuHandler(logging.Handler):
            def emit(self, record):
                print(record.getMessage())
                ray.util.remove_placement_group(placement_group)

        logging.getLogger("headrace").addHandler(ReleaseCpuHandler())
        ray_handles.SCHEDULING_CHECK_SECONDS = 0.5
        with Loader(pipeline) as loader:
            print(list(loader))
        assert ray.is_initialized()
        with Loader(pipeline) as loader:
            list(loader)
            ray.shutdown()
            try:
                list(loader)
            except StageError as error:
                print(error)
        assert not ray.is_initialized()
    """
    output = run_python(
        "-c", build_script(PIPELINE_SCRIPT) + build_script(script), quiet=False, **ray_environment
    )
    assert "needs one free CPU" in output
    assert "[0, -1, -2, -3, -4, -5]" in output
    assert "Ray was shut down" in output


@pytest.mark.parametrize(("minor", "hint"), [(14, ""), (15, ", on Python 3.14: Ray has no build for 3.15")])
def test_ray_not_installed_error_names_extra(minor, hint):
    script = f"""
        import sys
        sys.modules["ray"] = None
        sys.version_info = (3, {minor})
        try:
            st.map(abs, executor="ray")
        except ModuleNotFoundError as error:
            print(error)
    """
    assert run_python("-c", build_script(script)).endswith(f'pip install "headrace[ray]"{hint}\n')
