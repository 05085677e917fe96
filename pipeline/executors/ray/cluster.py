"""This process's connection to Ray, and the actors that its loaders share. Every method may block."""

import atexit
import os
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from pipeline.executors.ray._compat import use_private_rng
from pipeline.executors.ray.actor import WorkerActor
from pipeline.executors.ray.head import start_local_cluster
from pipeline.util.optional_imports import import_optional

_ACTOR_CLOSE_TIMEOUT_SECONDS = 2.5
_CONNECT_WAIT_SECONDS = 8.0  # how long `close` waits for a connection attempt that is in progress
_lock = threading.RLock()
_shared_cluster: Cluster | None = None


@dataclass(eq=False)
class SharedActor:
    """An actor, which reserves one CPU. Loaders share actors, or the first loader would hold every CPU."""

    handle: Any  # Ray's `ActorHandle`
    clients: set[ClusterClient] = field(default_factory=set)
    is_started: bool = False


class Cluster:
    """A Ray session: the user's if Ray is initialized, or else one that this object starts and closes."""

    def __init__(self) -> None:
        self.ray: Any = import_optional("ray", "ray")
        self.clients: set[ClusterClient] = set()
        self.actors: list[SharedActor] = []
        with ExitStack() as stack:
            if not self.ray.is_initialized():
                self._connect(stack)
            self._session_id = self._get_session_id()
            self.actor_class = self.ray.remote(num_cpus=1, enable_task_events=False)(WorkerActor)
            self._exit_stack = stack.pop_all()
        self._owner_pid = os.getpid()
        self._is_closed = False
        atexit.register(self.close)  # runs before Ray's own exit hook, which must not overlap calls to Ray

    @property
    def is_connected(self) -> bool:
        """Check this before each call: after the user's `ray.shutdown()`, a call would start a new cluster."""
        if self._is_closed or self._owner_pid != os.getpid():
            return False
        return self._is_current_session(self._session_id)

    def close(self) -> None:
        """Disconnect and stop the local cluster, if this object connected or started it."""
        if self._owner_pid != os.getpid():
            return
        with _lock:
            self._is_closed = True
            atexit.unregister(self.close)
            self._exit_stack.close()

    def _get_session_id(self) -> tuple[str, str]:
        context = self.ray.get_runtime_context()
        return context.get_job_id(), context.get_node_id()

    def _is_current_session(self, session_id: tuple[str, str]) -> bool:
        return bool(self.ray.is_initialized()) and self._get_session_id() == session_id

    def _connect(self, stack: ExitStack) -> None:
        address = os.environ.get("RAY_ADDRESS")
        if not address or address == "local":
            address = stack.enter_context(start_local_cluster())
        with use_private_rng():
            self.ray.init(address, logging_level="ERROR")
        stack.callback(self._disconnect, self._get_session_id())

    def _disconnect(self, session_id: tuple[str, str]) -> None:
        if self._is_current_session(session_id):
            self.ray.shutdown()


class ClusterClient:
    """One loader's reference to the shared `Cluster`, which is closed with its last client."""

    def __init__(self) -> None:
        self.client_id = uuid.uuid4().hex
        self._cluster: Cluster | None = None
        self._is_closed = False

    def connect(self) -> int:
        """Connect if necessary, release the actors of any earlier call, and return the cluster's CPU count."""
        global _shared_cluster
        with _lock:
            if self._is_closed:
                return 0
            if self._cluster and self._cluster.is_connected:
                self._release_actors(self._cluster)
            else:
                self._release_cluster()
            if _shared_cluster is None or not _shared_cluster.is_connected:
                _shared_cluster = Cluster()
            self._cluster = _shared_cluster
            self._cluster.clients.add(self)
            if self._is_closed:  # `close` timed out while the connection was being made
                self._release_cluster()
            with self.lock_cluster() as cluster:
                return int(cluster.ray.cluster_resources().get("CPU", 0))

    @contextmanager
    def lock_cluster(self) -> Iterator[Cluster]:
        """Keep the cluster from being closed during calls to Ray. Raise ConnectionError if it is already closed."""
        with _lock:
            if self._cluster is None or not self._cluster.is_connected:
                raise ConnectionError("Ray was shut down while the loader was using it")
            yield self._cluster

    def acquire_actor(self) -> SharedActor:
        """Return an actor that this client does not use yet, preferring one that has started."""
        with self.lock_cluster() as cluster:
            unused_actors = [actor for actor in cluster.actors if self not in actor.clients]
            if unused_actors:
                actor = max(unused_actors, key=lambda actor: actor.is_started)
            else:
                actor = SharedActor(cluster.actor_class.remote())
                cluster.actors.append(actor)
            actor.clients.add(self)
            return actor

    def kill_actor(self, actor: SharedActor) -> None:
        """Remove an actor that is unused, dead or unreachable."""
        with self.lock_cluster() as cluster:
            if actor in cluster.actors:
                cluster.actors.remove(actor)
                cluster.ray.kill(actor.handle)

    def close(self) -> None:
        """Release this client's actors and its reference to the cluster."""
        self._is_closed = True
        timeout = -1 if self._cluster else _CONNECT_WAIT_SECONDS
        is_locked = _lock.acquire(timeout=timeout)
        if not is_locked:
            return
        try:
            self._release_cluster()
        finally:
            _lock.release()

    def _release_actors(self, cluster: Cluster) -> None:
        actors = [actor for actor in cluster.actors if self in actor.clients]
        # Stop the fork servers first: after `ray.kill`, no process would reap them.
        calls = [actor.handle.close_session.remote(self.client_id) for actor in actors if actor.is_started]
        if calls:
            cluster.ray.wait(calls, num_returns=len(calls), timeout=_ACTOR_CLOSE_TIMEOUT_SECONDS)
        for actor in actors:
            actor.clients.remove(self)
            if not actor.clients:
                self.kill_actor(actor)

    def _release_cluster(self) -> None:
        cluster = self._cluster
        if cluster is None:
            return
        try:
            if cluster.is_connected:
                self._release_actors(cluster)
        finally:
            self._cluster = None
            cluster.clients.discard(self)
            if not cluster.clients:
                cluster.close()
