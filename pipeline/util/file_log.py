"""Recording which files a stage's code opens, through the interpreter's audit events.

A disk cache is stale once such a file has another version: its size and modification time.
`input_hooks` adds environment variables and the files that native code opens. The hooks are installed when
a log is first activated, so a process without a disk cache never has them.
"""

import importlib.util
import os
import stat
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, lru_cache
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote
from weakref import WeakKeyDictionary, WeakValueDictionary

from pipeline.util.code_owners import OWN_PACKAGE_PATHS
from pipeline.util.environment_versions import VARIABLE_KEY_PREFIX, read_variable_version
from pipeline.util.errors import logger

if TYPE_CHECKING:
    from pipeline.util.input_hooks import InputHooks

# A path and its version. The path of a directory ends with "/", and its version lists its entries.
# An environment variable has its name after `VARIABLE_KEY_PREFIX` instead of a path.
type FileRecord = tuple[str, str]

MISSING_VERSION = "missing"
OUTPUT_VERSION = "output"  # the stage itself writes or removes the path, so it is not an input
UNKNOWN_VERSION = "unknown"  # never equals a current version, so the cache is stale
# A file that was modified after this time may differ from what the process has already loaded from it.
IMPORT_TIME_NS = time.time_ns()

_IGNORED_PATH_PREFIXES = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    *OWN_PACKAGE_PATHS,
    "/proc/",
    "/sys/",
)
_UNKNOWN_INPUT_KEY = "<call arguments>"
_SQLITE_LOG_SUFFIX = "-wal"  # committed rows stay in this file until a SQLite checkpoint
_LOCK_FILE_NAMES = ("lock.mdb", "LOCK")  # the readers of a database modify these
_OUTPUT_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_LISTING_EVENTS = frozenset({"os.listdir", "os.scandir"})
_OUTPUT_EVENTS = frozenset({"os.remove", "tempfile.mkdtemp"})
_THREAD_EVENT = "_thread.start_joinable_thread"
_EVENTS = _LISTING_EVENTS | _OUTPUT_EVENTS | {"open", "sqlite3.connect", _THREAD_EVENT}
_ENGINE_THREAD_PREFIX = "headrace"
# These threads also serve other code, so they don't inherit the log of the thread that starts them.
_SHARED_THREAD_PREFIXES = (_ENGINE_THREAD_PREFIX, "asyncio_", "AnyIO", "Trio")

_active_log: ContextVar[FileLog | None] = ContextVar("file_log", default=None)
_logs_by_thread: WeakKeyDictionary[threading.Thread, FileLog] = WeakKeyDictionary()
_logs_by_code: WeakValueDictionary[CodeType, FileLog] = WeakValueDictionary()


class FileLog:
    """The version that each file had when it was first opened. Any thread may add records.

    Unpickling gives the receiving process's own copy, whose records return through `take_unsent_records`.
    """

    def __init__(self, *, is_copy: bool = False) -> None:
        self.parent: FileLog | None = None  # receives every record too
        self.is_copy = is_copy
        self._log_id = os.urandom(16).hex()
        self.clear_records()

    def __reduce__(self) -> tuple[object, ...]:
        return _attach_log, (self._log_id, self.generation_id)

    def clear_records(self) -> None:
        self.generation_id = os.urandom(16).hex()
        self.versions: dict[str, str] = {}
        self.records: list[FileRecord] = []  # the updates of `versions`, in order
        self._sent_counts: dict[int, int] = {}

    def add_records(self, records: Iterable[FileRecord]) -> None:
        for path, version in records:
            known_version = self.versions.get(path)
            if known_version is None or (version == OUTPUT_VERSION and known_version != OUTPUT_VERSION):
                self._set_version(path, version)
            elif path.startswith(VARIABLE_KEY_PREFIX) and known_version not in (version, UNKNOWN_VERSION):
                # Unlike a modification time, a variable may return to its first value.
                self._set_version(path, UNKNOWN_VERSION)

    def add_variable(self, name: str) -> None:
        """Record the environment variable `name`, or the list of all names if `name` is empty."""
        key = VARIABLE_KEY_PREFIX + name
        self.add_records([(key, read_variable_version(key))])

    def add_unknown_input(self) -> None:
        """Make the cache stale, because a call's arguments can't be read on this interpreter."""
        if _UNKNOWN_INPUT_KEY not in self.versions:
            logger.warning(
                "a disk cache can't read call arguments on this Python, so it is rebuilt in each epoch"
            )
            self.add_records([(_UNKNOWN_INPUT_KEY, UNKNOWN_VERSION)])

    def add_possible_file(self, path: str, *, may_be_missing: bool) -> str | None:
        """Record `path` and return its current version, or return None if it is not an input."""
        if path.startswith(_IGNORED_PATH_PREFIXES) or path.endswith("/") or self.is_temporary(path):
            return None
        version = read_path_version(path)
        if version == MISSING_VERSION and not may_be_missing:
            return None
        self.add_records([(path, version)])
        return version

    def add_output_if_changed(self, path: str, earlier_version: str) -> None:
        if read_path_version(path) != earlier_version:
            self.add_records([(path, OUTPUT_VERSION)])

    def add_directory_tree(self, path: str) -> None:
        """Record the entries of the directory `path`, and all files below it."""
        directory = path.rstrip("/") + "/"
        if directory in self.versions or directory.startswith(_IGNORED_PATH_PREFIXES):
            return
        version = read_path_version(directory)
        self.add_records([(directory, version)])
        for name in version.split("/")[1:]:
            if os.path.isdir(directory + name):
                self.add_directory_tree(directory + name)
            elif name not in _LOCK_FILE_NAMES:
                self.add_possible_file(directory + name, may_be_missing=False)

    def is_temporary(self, path: str) -> bool:
        """Return whether `path` is in a directory that the stages have created."""
        return self.versions.get(os.path.dirname(path)) == OUTPUT_VERSION

    def _set_version(self, path: str, version: str) -> None:
        self.versions[path] = version
        self.records.append((path, version))
        if self.parent:
            self.parent.add_records([(path, version)])

    def take_unsent_records(self, stream_id: int) -> list[FileRecord]:
        """In a worker's copy, return the records not yet sent with a task result of the stream `stream_id`.

        They are counted for each stream, because the results of a cancelled stream are discarded.
        """
        if not self.is_copy:
            return []
        sent_count = self._sent_counts.get(stream_id, 0)
        records = self.records[sent_count:]
        self._sent_counts[stream_id] = sent_count + len(records)
        return records

    def watch_code(self, code_objects: Iterable[CodeType]) -> None:
        """Also record the files that `code_objects` open on the user's own background threads."""
        _logs_by_code.update(dict.fromkeys(code_objects, self))


@contextmanager
def record_opened_files(log: FileLog | None) -> Iterator[None]:
    """Record in `log` what the current thread or task opens, and the threads that it starts."""
    if log is None:
        yield
        return
    _install_audit_hook()
    previous_log = _active_log.get()
    with _get_input_hooks().activate():
        _active_log.set(log)
        try:
            yield
        finally:
            _active_log.set(previous_log)


def read_path_version(path: str) -> str:
    """Return a file's size and modification time, or the entries of a directory whose path ends with "/"."""
    if path.startswith(VARIABLE_KEY_PREFIX):
        return read_variable_version(path)
    with suppress(OSError, ValueError):
        if path.endswith("/"):
            return "/".join(["", *sorted(os.listdir(path))])
        status = os.stat(path)
        is_empty_log = not status.st_size and path.endswith(_SQLITE_LOG_SUFFIX)  # a reader creates one
        if stat.S_ISREG(status.st_mode) and not is_empty_log:
            return f"{status.st_size}:{status.st_mtime_ns}"
    return MISSING_VERSION


@lru_cache(maxsize=64)
def _get_log_copy(log_id: str) -> FileLog:
    return FileLog(is_copy=True)


def _attach_log(log_id: str, generation_id: str) -> FileLog:
    log = _get_log_copy(log_id)
    if log.generation_id != generation_id:
        log.clear_records()
        log.generation_id = generation_id
    return log


@cache
def _install_audit_hook() -> None:
    sys.addaudithook(_handle_audit_event)


@cache
def _get_input_hooks() -> InputHooks:
    from pipeline.util.input_hooks import InputHooks

    return InputHooks(_find_log, _has_stage_threads)


def _has_stage_threads() -> bool:
    return bool(_logs_by_thread) and any(thread in _logs_by_thread for thread in threading.enumerate())


def _handle_audit_event(
    event: str,
    arguments: tuple[Any, ...],
    # An audit hook can't be removed, and still runs after the interpreter has set this module's globals to None.
    handled_events: frozenset[str] = _EVENTS,
    is_finalizing: Callable[[], bool] = sys.is_finalizing,
) -> None:
    if event not in handled_events or is_finalizing():
        return
    # An exception would fail the audited call, whose arguments may be invalid or a descriptor.
    with suppress(TypeError, ValueError):
        caller = sys._getframe(1)
        log = _find_log(caller)
        if log is None:
            return
        if event != _THREAD_EVENT:
            _record_event(log, event, arguments, caller.f_globals.get("__name__", ""))
            return
        thread = getattr(arguments[0], "__self__", None)
        if isinstance(thread, threading.Thread) and not thread.name.startswith(_SHARED_THREAD_PREFIXES):
            _logs_by_thread[thread] = log


def _find_log(frame: FrameType | None) -> FileLog | None:
    if log := _active_log.get():
        return log
    thread = threading.current_thread()
    if thread is threading.main_thread() or thread.name.startswith(_ENGINE_THREAD_PREFIX):
        return None
    while frame:
        if log := _logs_by_code.get(frame.f_code):
            return log
        frame = frame.f_back
    return _logs_by_thread.get(thread)


def _record_event(log: FileLog, event: str, arguments: tuple[Any, ...], caller_module: str) -> None:
    path = os.fsdecode(os.curdir if arguments[0] is None else arguments[0])
    # A traceback or a warning reads source lines, and the import system lists every directory of `sys.path`.
    is_import_scan = event in _LISTING_EVENTS and "importlib" in caller_module
    if is_import_scan or caller_module in ("tokenize", __name__) or path.startswith(_IGNORED_PATH_PREFIXES):
        return
    if event in _OUTPUT_EVENTS or (event == "open" and arguments[2] & _OUTPUT_FLAGS):
        log.add_records([(path, OUTPUT_VERSION)])
        return
    if event in _LISTING_EVENTS:
        path = path.rstrip("/") + "/"
    elif event == "sqlite3.connect":
        if path.startswith("file:"):
            path = unquote(path.removeprefix("file:").partition("?")[0])
        log.add_possible_file(path + _SQLITE_LOG_SUFFIX, may_be_missing=True)
    elif "__pycache__" in path:
        path = importlib.util.source_from_cache(path)
    if path not in log.versions and not log.is_temporary(path):
        log.add_records([(path, read_path_version(path))])
