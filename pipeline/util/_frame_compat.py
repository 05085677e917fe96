"""Reading the arguments of a running call, without running any of the user's code.

A `sys.monitoring` CALL event has only the first argument, which for a method is `self`. CPython has no API for the
others, so they are read from the caller's value stack (`_PyInterpreterFrame` in `pycore_interpframe_structs.h`).
"""

import ctypes
import dis
import inspect
from functools import partial
from types import FrameType
from typing import Any

_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)
_FRAME_DATA_OFFSET_BYTES = object.__basicsize__ + _POINTER_BYTES  # `PyFrameObject.f_frame`
_GLOBALS_OFFSET_BYTES = 3 * _POINTER_BYTES  # `_PyInterpreterFrame.f_globals`
_STACK_POINTER_OFFSET_BYTES = 8 * _POINTER_BYTES  # `_PyInterpreterFrame.stackpointer`
_TAG_MASK = 0b11  # the low bits of a `_PyStackRef`, which are both set if it holds an integer and no address


def read_call_arguments(caller: FrameType, offset: int, function: object) -> list[Any] | None:
    """Return the positional and keyword argument values of the call of `function` at `offset` in `caller`.

    Call this only from the callback of that CALL event, while the stack holds references to the arguments.
    Return None if the interpreter's frames have an unknown layout.
    """
    opcode, argument_count = caller.f_code.co_code[offset : offset + 2]
    opname = dis.opname[opcode]
    # The operands after the callable: `self` or NULL, the arguments, and for CALL_KW the tuple of keywords.
    operand_counts = {"CALL": argument_count + 1, "CALL_KW": argument_count + 2, "CALL_FUNCTION_EX": 3}
    if opname not in operand_counts:  # `super().name` raises a CALL event too
        return []
    arguments = _read_operands(caller, function, operand_counts[opname])
    if arguments is None:
        return None
    if opname == "CALL_KW":
        arguments.pop()
    elif opname == "CALL_FUNCTION_EX":
        arguments = flatten_containers(arguments)
    if type(function) is partial:
        return [*function.args, *arguments, *function.keywords.values()]
    return arguments


def list_parameter_values(frame: FrameType) -> list[object]:
    """Return the current values of the parameters of the function that runs in `frame`."""
    parameters = inspect.getargvalues(frame)
    names = [*parameters.args, parameters.varargs, parameters.keywords]
    return flatten_containers([parameters.locals.get(name) for name in names if name])


def flatten_containers(values: list[Any]) -> list[Any]:
    """Replace each list and tuple in `values` with its elements, and each dict with its values."""
    elements: list[Any] = []
    for value in values:
        if type(value) is dict:
            elements += value.values()
        elif type(value) is list or type(value) is tuple:
            elements += value
        else:
            elements.append(value)
    return elements


def _read_operands(frame: FrameType, function: object, operand_count: int) -> list[Any] | None:
    """Return the top `operand_count` stack entries other than NULL, or None unless `function` is below them."""
    # Each address is checked against a known value before it is followed, so that another layout can't crash.
    frame_address = _read_pointer(id(frame) + _FRAME_DATA_OFFSET_BYTES)
    if not frame_address or _read_pointer(frame_address + _GLOBALS_OFFSET_BYTES) != id(frame.f_globals):
        return None
    stack_end = _read_pointer(frame_address + _STACK_POINTER_OFFSET_BYTES)
    stack_start = stack_end - (operand_count + 1) * _POINTER_BYTES
    if not frame_address < stack_start < stack_end <= frame_address + frame.__sizeof__():
        return None
    function_reference, *references = map(_read_pointer, range(stack_start, stack_end, _POINTER_BYTES))
    if function_reference & ~_TAG_MASK != id(function):
        return None
    addresses = [reference & ~_TAG_MASK for reference in references if reference & _TAG_MASK != _TAG_MASK]
    return [ctypes.cast(address, ctypes.py_object).value for address in addresses if address]


def _read_pointer(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value
