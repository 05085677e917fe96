"""`tar(rename=)`: one field name for several alternative extensions."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

# (field name, its extensions in order of priority) pairs. Tuples make it a key of `lru_cache`.
type Renaming = tuple[tuple[str, tuple[str, ...]], ...]


def validate_renaming(rename: Mapping[str, str | Sequence[str]] | None) -> Renaming:
    """Return `rename` with its extensions in lower case, as they are in samples."""
    if rename is None:
        return ()
    type_message = f'rename must be a dict like {{"image": ("jpg", "png")}}, not {rename!r}'
    if not isinstance(rename, Mapping):
        raise TypeError(type_message)
    renaming = []
    used_extensions: set[str] = set()
    for field, value in rename.items():
        alternatives = [value] if isinstance(value, str) else value
        if not isinstance(alternatives, Sequence):
            raise TypeError(type_message)
        if not all(isinstance(name, str) for name in [field, *alternatives]):
            raise TypeError(type_message)
        extensions = tuple(extension.lower() for extension in alternatives)
        if "__key__" in (field, *extensions):
            raise ValueError("rename cannot contain '__key__', which is not a member's extension")
        if not extensions or any(not name or name[0] == "." or ";" in name for name in extensions):
            raise ValueError(
                f'rename[{field!r}] must list extensions without a leading dot, like ("jpg", "png"), '
                f"not {value!r}"
            )
        for extension in extensions:
            if extension in used_extensions:
                raise ValueError(f"rename lists the extension {extension!r} more than once")
            used_extensions.add(extension)
        renaming.append((field, extensions))
    return tuple(renaming)


def rename_fields[V](sample: dict[str, V], renaming: Renaming) -> dict[str, V]:
    """Return `sample` with the first existing extension of each field renamed to that field."""
    return dict(zip(_get_field_names(tuple(sample), renaming), sample.values(), strict=True))


@lru_cache(maxsize=1024)
def _get_field_names(names: tuple[str, ...], renaming: Renaming) -> tuple[str, ...]:
    field_by_extension = {}
    for field, extensions in renaming:
        if existing_extensions := [extension for extension in extensions if extension in names]:
            field_by_extension[existing_extensions[0]] = field
    field_names = tuple(field_by_extension.get(name, name) for name in names)
    for extension, field in field_by_extension.items():
        if field_names.count(field) > 1:
            raise ValueError(
                f"rename cannot name the {extension!r} member {field!r}, because the sample also has a "
                f"{field!r} member: choose another field name"
            )
    return field_names
