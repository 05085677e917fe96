"""Passing a worker's log records to the handlers of the user's process."""

import logging
from collections.abc import Iterable
from logging.handlers import QueueHandler
from typing import NamedTuple

from pipeline.workers.snapshot.user_code import SCALAR_TYPES

type RecordFields = dict[str, object]


class LoggerSettings(NamedTuple):
    level: int
    propagate: bool
    disabled: bool
    has_handlers: bool


_DEFAULT_SETTINGS = LoggerSettings(logging.NOTSET, propagate=True, disabled=False, has_handlers=False)


class _RecordCollector(QueueHandler):
    """Keeps formatted records until they are sent with a result."""

    def __init__(self) -> None:
        logging.Handler.__init__(self)
        self.records: list[RecordFields] = []
        self._last_record: logging.LogRecord | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if record is self._last_record:  # it has propagated to another logger that has this handler
            return
        self._last_record = record
        try:
            fields = vars(self.prepare(record))
            self.records.append({name: _convert_field(value) for name, value in fields.items()})
        except Exception:
            self.handleError(record)


def _convert_field(value: object) -> object:
    """Convert a value from `extra` to text unless it is a scalar, because it may not be picklable."""
    if type(value) in SCALAR_TYPES:
        return value
    return str(value)


_collector = _RecordCollector()
_replaced_handlers: dict[logging.Logger, list[logging.Handler]] = {}
_logger_settings: dict[str, LoggerSettings] = {}


def get_logger_settings() -> dict[str, LoggerSettings]:
    """Return the settings of each logger that has been configured, by name."""
    settings = {}
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        if not isinstance(logger, logging.Logger):
            continue
        if logger.level or logger.handlers or logger.disabled or not logger.propagate:
            has_handlers = any(type(handler) is not logging.NullHandler for handler in logger.handlers)
            settings[logger.name] = LoggerSettings(
                logger.level, logger.propagate, logger.disabled, has_handlers
            )
    return settings


def set_logger_settings(settings: dict[str, LoggerSettings]) -> None:
    """Apply a result of `get_logger_settings` in a worker, and start forwarding."""
    stop_forwarding()
    for name, values in (dict.fromkeys(_logger_settings, _DEFAULT_SETTINGS) | settings).items():
        logger = logging.getLogger(name)
        logger.setLevel(values.level)
        logger.propagate = values.propagate
        logger.disabled = values.disabled
    _logger_settings.clear()
    _logger_settings.update(settings)
    start_forwarding()


def start_forwarding() -> None:
    """Collect the records of each logger that has handlers in the user's process."""
    for name, values in _logger_settings.items():
        if values.has_handlers:
            logger = logging.getLogger(name)
            _replaced_handlers.setdefault(logger, logger.handlers)
            logger.handlers = [_collector]


def stop_forwarding() -> None:
    """Restore this process's own handlers."""
    while _replaced_handlers:
        logger, handlers = _replaced_handlers.popitem()
        logger.handlers = handlers


def pop_log_records() -> list[RecordFields]:
    """Return the records that this worker has collected since the previous call."""
    records = _collector.records
    _collector.records = []
    return records


def emit_log_records(records: Iterable[RecordFields]) -> None:
    """Pass a worker's `records` to the handlers of this process."""
    for fields in records:
        record = logging.makeLogRecord(fields)
        logging.getLogger(record.name).handle(record)
