"""Calls the parts of the C API that the Python module has no use for, in this process."""

import ctypes
import os

import torch
from folders import BUILD

LIBRARY = ctypes.PyDLL(BUILD / "libbatchlift.so")
HANDLE, SIZE, TEXT, POINTER = ctypes.c_uint64, ctypes.c_size_t, ctypes.c_char_p, ctypes.c_void_p
WRAP_TENSOR = ctypes.PyDLL(torch._C.__file__)["_Z16THPVariable_WrapRKN2at10TensorBaseE"]
WRAP_TENSOR.restype = ctypes.py_object
KINDS = [
    "error",
    "none",
    "bool",
    "int",
    "float",
    "complex",
    "string",
    "dtype",
    "tensor",
    "tuple",
    "dict",
    "function",
]


class CError(Exception):
    pass


def c(name, *args, gives=HANDLE):
    """A plain int among the arguments is a handle."""
    function = LIBRARY[f"bl_{name}"]
    function.restype = gives
    return function(*(HANDLE(arg) if type(arg) is int else arg for arg in args))


def handles(values):
    return SIZE(len(values)), (HANDLE * len(values))(*map(to_c, values))


def to_c(value):
    if isinstance(value, torch.Tensor):
        return c("from_aten", ctypes.byref(POINTER(value._cdata)))
    if isinstance(value, dict):
        count, items = handles(list(value.values()))
        return c("dict", count, (TEXT * len(value))(*(str(key).encode() for key in value)), items)
    if isinstance(value, tuple | list):
        return c("tuple", *handles(value))
    if isinstance(value, str):
        return c("string", value.encode())
    if value is None:
        return c("none")
    c_type = {bool: ctypes.c_bool, int: ctypes.c_int64, float: ctypes.c_double}[type(value)]
    return c(type(value).__name__, c_type(value))


def from_c(handle):
    match KINDS[c("kind_of", handle, gives=ctypes.c_int)]:
        case "error":
            raise CError(c("message", handle, gives=TEXT).decode(errors="replace"))
        case "bool":
            return bool(c("as_int", handle))
        case "int":
            return c("as_int", handle, gives=ctypes.c_int64)
        case "float":
            return c("as_float", handle, gives=ctypes.c_double)
        case "string":
            return c("as_string", handle, gives=TEXT).decode()
        case "tensor":
            held = POINTER(c("to_aten", handle, gives=POINTER))
            tensor = WRAP_TENSOR(held)
            LIBRARY.aoti_torch_delete_tensor_object(held)
            return tensor
        case "tuple":
            return tuple(from_c(c("at", handle, i)) for i in range(c("len", handle)))
        case "dict":
            keys = (from_c(c("key_at", handle, i)) for i in range(c("len", handle)))
            return {key: from_c(c("at", handle, i)) for i, key in enumerate(keys)}
        case "function":
            return Function(handle)


def in_scope(work):
    outer, scope = c("enter"), c("enter")
    try:
        return from_c(c("leave", scope, work()))
    finally:
        c("leave", outer, 0)


class Function:
    def __init__(self, handle):
        self.handle = c("keep", handle)

    def __del__(self, drop=LIBRARY.bl_drop, handle_type=HANDLE):
        drop(handle_type(self.handle))

    def __call__(self, *args):
        return in_scope(lambda: c("call", self.handle, *handles(args)))


def load_model(path, loader="load_model"):
    return in_scope(lambda: c(loader, os.fsencode(path)))


def subscript(tensor, text, *values):
    return in_scope(lambda: c("subscript", to_c(tensor), text.encode(), *handles(values)))
