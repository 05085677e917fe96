"""The underscore-prefixed names of fsspec, s3fs and gcsfs, each with a fallback or a clear error.

fsspec's public methods run on a global event loop thread that never ends, so its coroutines are called
directly instead.
"""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any

type FileSystem = Any  # fsspec has no type annotations

_URL_METHODS = ("_get_kwargs_from_urls", "_strip_protocol")
_ASYNC_METHODS = ("_info", "_glob", "_find", "_cat_file")
_S3_METHODS = ("_call_s3",)
_GCS_METHODS = ("_set_session", "_get_headers", "_get_params")


def validate_filesystem_class(filesystem_class: type[FileSystem]) -> None:
    """Raise ImportError unless `filesystem_class` has the private methods that this module calls."""
    _require_methods(filesystem_class, _URL_METHODS)
    if filesystem_class.async_impl:
        _require_methods(filesystem_class, _ASYNC_METHODS)


def validate_s3_class(filesystem_class: type[FileSystem]) -> None:
    """Raise ImportError unless `call_s3` works with instances of `filesystem_class`."""
    _require_methods(filesystem_class, _S3_METHODS)


def _require_methods(filesystem_class: type[FileSystem], names: Iterable[str]) -> None:
    for name in names:
        if not callable(getattr(filesystem_class, name, None)):
            package = filesystem_class.__module__.partition(".")[0]
            raise ImportError(
                f"the installed version of {package} is not supported, because {filesystem_class.__name__} "
                f"has no method {name}: upgrade Headrace, or install an earlier version of {package}"
            )


def parse_url_options(filesystem_class: type[FileSystem], url: str) -> dict[str, object]:
    """Return the constructor arguments that `url` contains, such as a host and a user name."""
    options: dict[str, object] = filesystem_class._get_kwargs_from_urls(url)
    return options


def strip_protocol(filesystem: FileSystem, url: str) -> str:
    """Return the path by which `filesystem` refers to `url`."""
    path: str = filesystem._strip_protocol(url)
    return path


def get_async_method(filesystem: FileSystem, name: str) -> Callable[..., Awaitable[Any]]:
    """Return the coroutine function behind the blocking method `name`."""
    method: Callable[..., Awaitable[Any]] = getattr(filesystem, f"_{name}")
    return method


def get_http_session(filesystem: FileSystem) -> Any:
    """Return the aiohttp session of an asynchronous file system, or None if it has none."""
    return getattr(filesystem, "_session", None)


async def get_gcs_request_arguments(filesystem: FileSystem) -> tuple[Any, dict[str, object]]:
    """Return gcsfs's aiohttp session, and the arguments that authorize and bill a request."""
    _require_methods(type(filesystem), _GCS_METHODS)
    session = await filesystem._set_session()
    return session, {"headers": filesystem._get_headers(None), "params": filesystem._get_params({})}


def wrap_s3_calls(filesystem: FileSystem, wrapper: Callable[..., Awaitable[object]]) -> None:
    """Make `filesystem` send each request as `wrapper(original_function, operation, *args, **parameters)`."""
    filesystem._call_s3 = partial(wrapper, filesystem._call_s3)


async def call_s3(filesystem: FileSystem, operation: str, **parameters: object) -> dict[str, Any]:
    """Call an S3 operation with s3fs's region lookup and error translation, and return the response."""
    response: dict[str, Any] = await filesystem._call_s3(operation, **parameters)
    return response


def get_s3_client_owner(filesystem: FileSystem) -> Any:
    """Return the context manager that owns s3fs's clients for all regions, or None if it isn't found."""
    return getattr(filesystem, "_s3creator", None)
