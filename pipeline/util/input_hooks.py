"""Recording the inputs of cached stages that raise no `sys.audit` event, with `sys.monitoring`.

These are the environment variables that the user's code reads, and the paths that are passed to a library,
whose native code may open them.
"""

import atexit
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from sys import monitoring
from types import CodeType, FrameType, FunctionType
from typing import Protocol

from pipeline.util._frame_compat import flatten_containers, list_parameter_values, read_call_arguments
from pipeline.util.code_owners import CodeOwner, describe_callable, get_file_owner
from pipeline.util.environment_versions import is_worker_variable, record_assignment
from pipeline.util.errors import PipelineError

TOOL_NAME = "headrace-cache"

# In order of preference. 4 and 5 come last, because `workers.draw_hooks` uses them to intercept RNG calls.
_TOOL_IDS = (3, 2, 1, 0, 5, 4)
# Switching events on recompiles every function that runs, which is too slow to do for each task.
_IDLE_TIMEOUT_SECONDS = 0.5
_BACKGROUND_IDLE_TIMEOUT_SECONDS = 60.0  # a thread that a stage has started may read ahead between tasks

_MAX_PATH_LENGTH = 4096
_PATH_TYPES = (str, bytes, PurePath)
_READER_NAME = re.compile(r"(?<!th)read|open|load(?!s)|scan|dataset|file|^from_", re.IGNORECASE)
_FILE_TEST_NAMES = frozenset({"exists", "isfile", "is_file", "getsize"})
_FILE_NAME_SUFFIX = re.compile(r"\.[A-Za-z]\w{0,9}\Z")

_ENVIRON_METHODS = ("__getitem__", "__iter__", "__setitem__", "__delitem__")
# These modules read a variable on behalf of their caller, as in `os.getenv` and `Path.expanduser`.
_ENVIRON_ACCESSOR_MODULES = frozenset({"os", "collections.abc", "_collections_abc", "posixpath", "pathlib"})


class InputLog(Protocol):
    """The part of `FileLog` that the hooks use."""

    @property
    def is_copy(self) -> bool: ...
    def add_directory_tree(self, path: str) -> None: ...
    def add_possible_file(self, path: str, *, may_be_missing: bool) -> str | None: ...
    def add_output_if_changed(self, path: str, earlier_version: str) -> None: ...
    def add_variable(self, name: str) -> None: ...
    def add_unknown_input(self) -> None: ...


class InputHooks:
    """Adds inputs to the log that `find_log` returns for a frame. The hooks are removed when idle."""

    def __init__(
        self, find_log: Callable[[FrameType], InputLog | None], has_stage_threads: Callable[[], bool]
    ) -> None:
        self._find_log = find_log
        self._has_stage_threads = has_stage_threads
        self._tool_id: int | None = None
        self._scope_count = 0
        self._idle_deadline = 0.0
        self._reset_lock()
        os.register_at_fork(after_in_child=self._reset_lock)
        atexit.register(self._uninstall_callbacks)  # they must not run while modules are finalized
        # The log, call site and path versions of each running call with path arguments, by the caller's frame id.
        self._running_calls: dict[int, tuple[InputLog, tuple[CodeType, int], dict[str, str]]] = {}

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Keep the hooks installed during the `with` block. Any thread may call this."""
        try:
            with self._lock:
                self._scope_count += 1
                if self._tool_id is None:
                    self._install_callbacks()
            yield
        finally:
            timeout = _BACKGROUND_IDLE_TIMEOUT_SECONDS if self._has_stage_threads() else _IDLE_TIMEOUT_SECONDS
            with self._lock:
                self._idle_deadline = time.monotonic() + timeout
                self._scope_count -= 1

    def _reset_lock(self) -> None:
        self._lock = threading.RLock()  # a finalizer may leave one scope while another is entered

    def _install_callbacks(self) -> None:
        tool_id = next((tool_id for tool_id in _TOOL_IDS if monitoring.get_tool(tool_id) is None), None)
        if tool_id is None:
            raise PipelineError(
                "a disk cache needs a sys.monitoring tool id, but all are in use: stop one tool"
            )
        monitoring.use_tool_id(tool_id, TOOL_NAME)
        self._tool_id = tool_id
        events = monitoring.events
        monitoring.register_callback(tool_id, events.CALL, self._handle_call)
        monitoring.register_callback(tool_id, events.C_RETURN, self._handle_native_return)
        monitoring.register_callback(tool_id, events.PY_START, self._handle_environ_access)
        for name in _ENVIRON_METHODS:
            monitoring.set_local_events(tool_id, getattr(os._Environ, name).__code__, events.PY_START)
        monitoring.set_events(tool_id, events.CALL)

    def _uninstall_if_idle(self) -> None:
        if time.monotonic() < self._idle_deadline or not self._lock.acquire(blocking=False):
            return
        try:
            if not self._scope_count:
                self._uninstall_callbacks()
        finally:
            self._lock.release()

    def _uninstall_callbacks(self) -> None:
        tool_id = self._tool_id
        self._tool_id = None
        self._running_calls.clear()
        if tool_id is not None:
            monitoring.free_tool_id(tool_id)

    def _handle_call(self, code: CodeType, offset: int, function: object, first_argument: object) -> object:
        if not self._scope_count:
            self._uninstall_if_idle()
        name, owner = describe_callable(function)
        caller_owner = get_file_owner(code.co_filename)
        has_path_argument = _is_path_type(first_argument)
        # A call site with a variable callee, such as `function(sample)`, may call a file reader next time.
        is_callee_fixed = name in code.co_names
        is_library_call = owner is CodeOwner.LIBRARY
        is_user_call = caller_owner is CodeOwner.USER
        # The builtin `map` calls a native function without a CALL event.
        is_mapped = (
            function is map and is_user_call and describe_callable(first_argument)[1] is CodeOwner.LIBRARY
        )
        is_reader = is_mapped or (is_library_call and bool(_READER_NAME.search(name)))
        is_file_test = is_user_call and name in _FILE_TEST_NAMES
        caller = sys._getframe(1)
        arguments: list[object] | None = [first_argument]
        if is_reader or (is_user_call and is_library_call and type(function) is not FunctionType):
            arguments = read_call_arguments(caller, offset, function)
            # A call site with only options, such as `array.astype("float32")`, is not monitored again.
            has_path_argument |= arguments is None or any(
                "." in path or "/" in path for path in _iter_paths(arguments)
            )
        if not (is_reader or (has_path_argument and (is_library_call or is_file_test))):
            may_read_later = first_argument is None and is_library_call
            may_read_later |= has_path_argument and owner is CodeOwner.USER
            return monitoring.DISABLE if is_callee_fixed and not may_read_later else None
        log = self._find_log(caller)
        if log is None:
            return None
        if arguments is None:
            log.add_unknown_input()
            return None
        # A library's own calls also have URLs and the directories that it searches as arguments.
        is_outermost_call = is_user_call or not is_callee_fixed
        versions = _record_paths(log, arguments, is_reader=is_reader, is_outermost_call=is_outermost_call)
        if versions:
            self._running_calls[id(caller)] = (log, (code, offset), versions)
        return None

    def _handle_native_return(self, code: CodeType, offset: int, function: object, argument: object) -> None:
        if not self._running_calls:
            return
        if running_call := self._running_calls.pop(id(sys._getframe(1)), None):
            log, call_site, versions = running_call
            if call_site == (code, offset):  # otherwise the entry is that of a Python function
                for path, version in versions.items():
                    log.add_output_if_changed(path, version)

    def _handle_environ_access(self, code: CodeType, offset: int) -> None:
        frame = sys._getframe(1)
        log = self._find_log(frame)
        key = frame.f_locals.get("key", "")
        if log is None or not isinstance(key, str | bytes):
            return
        name = os.fsdecode(key)
        if code.co_name == "__setitem__":
            value = frame.f_locals["value"]
            if isinstance(value, str | bytes):
                record_assignment(name, os.fsdecode(value))
        elif code.co_name == "__delitem__":
            record_assignment(name, None)
        elif _is_read_by_user(frame, name) and not (log.is_copy and is_worker_variable(name)):
            log.add_variable(name)


def _record_paths(
    log: InputLog, arguments: list[object], *, is_reader: bool, is_outermost_call: bool
) -> dict[str, str]:
    """Add the files that `arguments` name to `log`, and return their current versions by path."""
    first_paths = list(_iter_paths(arguments[:1]))
    other_arguments = arguments
    if is_reader:
        # The path follows `self` in a method call, but a "." or "/" there is more likely a separator option.
        first_paths = first_paths or [path for path in _iter_paths(arguments[1:2]) if path.strip("./")]
        other_arguments = [*arguments, *flatten_containers(list(filter(_is_path_sequence, arguments)))]
    versions = {}
    for path in dict.fromkeys([*first_paths, *_iter_paths(other_arguments)]):
        is_main_path = is_outermost_call and path in first_paths
        if is_reader and is_main_path and os.path.isdir(path):
            log.add_directory_tree(path)
        elif version := log.add_possible_file(path, may_be_missing=is_main_path and _looks_like_file(path)):
            versions[path] = version
    return versions


def _is_path_type(value: object) -> bool:
    # A proxy or a mock may run code or give a wrong answer in `isinstance`.
    return issubclass(type(value), _PATH_TYPES)


def _is_path_sequence(value: object) -> bool:
    return (type(value) is list or type(value) is tuple) and bool(value) and _is_path_type(value[0])


def _iter_paths(values: Iterable[object]) -> Iterator[str]:
    """Yield those of `values` that may be paths."""
    for value in filter(_is_path_type, values):
        assert isinstance(value, _PATH_TYPES)
        path = str(value) if isinstance(value, PurePath) else value
        if 0 < len(path) < _MAX_PATH_LENGTH:
            text = os.fsdecode(path)
            if "\0" not in text:
                yield text


def _looks_like_file(path: str) -> bool:
    """Return whether `path` is more likely the name of a file than a text sample or a URL."""
    if not _FILE_NAME_SUFFIX.search(path) or "://" in path:
        return False
    return not any(map(str.isspace, path)) or os.path.isdir(os.path.dirname(path))


def _is_read_by_user(frame: FrameType | None, name: str) -> bool:
    """Return whether the user's code reads the variable `name`, or passes that name to a library that does."""
    while frame and frame.f_globals.get("__name__") in _ENVIRON_ACCESSOR_MODULES:
        frame = frame.f_back
    callee = None
    while frame and get_file_owner(frame.f_code.co_filename) is not CodeOwner.USER:
        callee = frame
        frame = frame.f_back
    if frame is None:
        return False
    return callee is None or name in _iter_paths(list_parameter_values(callee))
