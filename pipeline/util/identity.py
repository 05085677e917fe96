"""Stable identities: how this project's own classes and functions appear in a disk cache's key.

The key names the cache's directory. It hashes the objects that stages hold, by class name and pickle state,
and functions by module and qualified name. A stable identity fixes those values, so that a rename or a move
in the source doesn't invalidate users' caches. They are names in a stored format, like the column names of a
database, and not compatibility shims: nothing can be imported or called by them. Change one only when a
release changes the samples that a stage produces.
"""

from collections.abc import Callable
from typing import NamedTuple

_ATTRIBUTE_NAME = "__stable_name__"


class StableName(NamedTuple):
    """The name that is hashed. For a class, only the top-level package of `module` is significant."""

    module: str
    qualname: str


def stable_name[T](module: str, qualname: str) -> Callable[[T], T]:
    """Return a decorator that makes a class or a function hash as `module` and `qualname`.

    The name is not inherited. An instance of a decorated class hashes as that name, followed by the
    result of the first of these methods that it has:

    - `get_identity()`: any value that determines the behavior of the instance.
    - `get_stable_state()`: a value that replaces the instance's pickle state, such as a dict whose keys
      are the stored names of its attributes. Order, types and object sharing are all significant.
    - `__reduce_ex__()`, which depends on the Python names of the attributes.
    """

    def set_stable_name(target: T) -> T:
        setattr(target, _ATTRIBUTE_NAME, StableName(module, qualname))
        return target

    return set_stable_name


def get_stable_name(target: object) -> StableName | None:
    """Return the name that `stable_name` gave to the class or function `target`, if any."""
    name: StableName | None = vars(target).get(_ATTRIBUTE_NAME)
    return name
