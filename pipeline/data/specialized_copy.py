"""Source code that copies samples of one structure without a call, or a loop over their fields."""

from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

from numpy import ndarray

from pipeline.data.copying import ARRAY_FIELD_BYTES, ELEMENT_BYTES, SCALAR_TYPES

type FieldKind = Literal["array", "scalar", "other"]

_MAX_FIELD_COUNT = 15


class SampleStructure(NamedTuple):
    """The top level of a sample that is a plain tuple, dict or array."""

    container_type: type
    keys: tuple[Hashable, ...]  # empty except for a dict
    field_kinds: tuple[FieldKind, ...]


def infer_structure(sample: Any) -> SampleStructure | None:
    """Return the structure of `sample`, or None unless it is an array, or a plain tuple or dict with few fields."""
    if type(sample) is ndarray:
        return SampleStructure(ndarray, (), ())
    if type(sample) is tuple and 0 < len(sample) <= _MAX_FIELD_COUNT:
        return SampleStructure(tuple, (), tuple(map(_classify_field, sample)))
    if type(sample) is dict and 0 < len(sample) <= _MAX_FIELD_COUNT:
        return SampleStructure(dict, tuple(sample), tuple(map(_classify_field, sample.values())))
    return None


def _classify_field(value: object) -> FieldKind:
    if type(value) is ndarray:
        return "array"
    return "scalar" if type(value) in SCALAR_TYPES else "other"


def generate_copy_lines(
    structure: SampleStructure, copier: str, namespace: dict[str, Any], *, counts_bytes: bool
) -> list[str]:
    """Return lines that are equivalent to `sample = copier.copy_sample(sample)`, and faster for `structure`.

    `copier` is the variable name of a `SampleCopier` without an allocator. Its `nbytes` is too low unless
    `counts_bytes` is set. The user's keys are added to the globals in `namespace`, and never to the text.
    """
    keys = {f"{copier}_key{index}": key for index, key in enumerate(structure.keys)}
    namespace.update(keys, ndarray=ndarray, SCALAR_FIELD_TYPES=SCALAR_TYPES)
    fallback = f"else: sample = {copier}.copy_sample(sample)"
    if structure.container_type is ndarray:
        count_bytes = f"; {copier}.nbytes += sample.nbytes + {ARRAY_FIELD_BYTES}" if counts_bytes else ""
        return [f"if type(sample) is ndarray: sample = sample.copy(){count_bytes}", fallback]
    fields = [f"field{index}" for index in range(len(structure.field_kinds))]
    type_checks = []
    nbytes_terms = [str(ELEMENT_BYTES * len(keys))]
    copies = []
    for field, kind in zip(fields, structure.field_kinds, strict=True):
        if kind == "array":
            type_checks.append(f"type({field}) is ndarray")
            nbytes_terms.append(f"{field}.nbytes + {ARRAY_FIELD_BYTES}")
            copies.append(f"{field}.copy()")
        elif kind == "scalar":
            type_checks.append(f"type({field}) in SCALAR_FIELD_TYPES")
            copies.append(field)
        else:
            copies.append(f"{copier}.copy_sample({field})")

    if keys:
        unpack = [f"{field} = sample[{key}]" for field, key in zip(fields, keys, strict=True)]
        # Assigning to a shallow copy keeps the key order of each sample.
        build = ["copied = sample.copy()"]
        build += [
            f"copied[{key}] = {copy}" for key, copy in zip(keys, copies, strict=True) if copy not in fields
        ]
        build.append("sample = copied")
        temporaries = [*fields, "copied"]
    else:
        unpack = [f"{', '.join(fields)}, = sample"]
        build = [f"sample = {', '.join(copies)},"]
        temporaries = fields
    if counts_bytes:
        build.append(f"{copier}.nbytes += {' + '.join(nbytes_terms)}")
    container_checks = [
        f"type(sample) is {structure.container_type.__name__}",
        f"len(sample) == {len(fields)}",
        *(f"{key} in sample" for key in keys),
    ]
    return [
        f"if {' and '.join(container_checks)}:",
        f"    {'; '.join(unpack)}",
        f"    if {' and '.join(type_checks) or True}: {'; '.join(build)}",
        f"    {fallback}",
        f"    {' = '.join(temporaries)} = None",  # the source's arrays must not outlive the copy
        fallback,
    ]
