"""Ray's private names are available, and a missing one is an error. No cluster is started."""

import random

import pytest

pytest.importorskip("ray")

from ray import _raylet
from ray._private import node, ray_constants

from pipeline.executors.ray._compat import disable_api_server, use_loopback_address, use_private_rng


def test_use_private_rng_inside_block_replaces_global_generator():
    with use_private_rng():
        assert isinstance(_raylet.random, random.Random)
    assert _raylet.random is random


def test_use_loopback_address_inside_block_disables_external_address(monkeypatch):
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    with use_loopback_address():
        assert not ray_constants.ENABLE_RAY_CLUSTER
    assert ray_constants.ENABLE_RAY_CLUSTER


def test_use_loopback_address_without_setting_raises(monkeypatch):
    monkeypatch.delattr(ray_constants, "ENABLE_RAY_CLUSTER")
    with pytest.raises(RuntimeError, match=r"ENABLE_RAY_CLUSTER\. Call ray\.init"), use_loopback_address():
        pass


def test_disable_api_server_without_hook_raises(monkeypatch):
    monkeypatch.delattr(node.Node, "start_api_server")
    with pytest.raises(RuntimeError, match=r"start_api_server\. Call ray\.init"):
        disable_api_server()
