"""Our custom operators. ONNX Runtime calls this Python only while it makes a session."""

from __future__ import annotations

import ctypes
import functools
import math
import signal
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from recurra.base.limits import dtype_named
from recurra.base.system import system
from recurra.base.system.portable import address_of
from recurra.base.threads import fork_safe_lock
from recurra.jit import cache
from recurra.loading.onnx.schema import DTYPES, ELEMENT_TYPES
from recurra.onnx.runtime import capi, compute
from recurra.onnx.runtime.capi import ApiFunction
from recurra.onnx.runtime.replacement import Replacement
from recurra.onnx.runtime.rewriting import DOMAIN, OPERATORS, TICKET
from recurra.stack.schedule import Array

_INTEGER_ATTRIBUTE, _LAST_VERSION = 1, 2**31 - 1
_lock = fork_safe_lock()
_pending: dict[int, Replacement] = {}  # by ticket


@contextmanager
def expecting(options: Any, replacements: Sequence[Replacement]) -> Iterator[None]:
    """Registers our operators in the options, and the replacements while a session is made."""
    with _lock:
        if options not in (operators := _operators()).options:
            options.register_custom_ops_library(operators.path)
            operators.options.add(options)
    _pending.update({one.ticket: one for one in replacements})
    try:
        yield
    finally:
        for one in replacements:
            del _pending[one.ticket]


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Postpones signal handlers: one that raised in a C callback would leave its result junk."""
    arrived: list[Callable[[], object]] = []

    def note(handler: Callable[..., object], *arguments: Any) -> None:
        arrived.append(functools.partial(handler, *arguments))

    is_main = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        stack.callback(lambda: [handle() for handle in arrived])
        for number in signal.valid_signals() if is_main else ():
            if callable(handler := signal.getsignal(number)):
                stack.callback(signal.signal, number, handler)
                signal.signal(number, functools.partial(note, handler))
        yield


class _Operators:
    def __init__(self) -> None:
        self.options: weakref.WeakSet[Any] = weakref.WeakSet()
        self._library, self._domain = compute.library(), 0
        self._kept: list[Any] = []
        register = self._callback(2, self._register)  # ONNX Runtime takes it only from a library
        self.path = system.stub_library("RegisterCustomOps", register, cache.directory())
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # sessions may die after the modules do

    def _callback(self, arguments: int, function: Callable[..., int | None]) -> Any:
        def guarded(*words: int) -> Any:
            try:
                return function(*words)
            except Exception as error:  # it cannot pass through ONNX Runtime
                message = f"in Recurra: {error!r}".encode(errors="replace")
                return self._api.raw(ApiFunction.CreateStatus, capi.RUNTIME_EXCEPTION, message)

        self._kept.append(callback := capi.prototype(arguments)(guarded))
        return address_of(callback)

    def _register(self, options: int, base: int) -> Any:
        if not self._domain:
            self._api = capi.Api(base)
            domain = self._api.get(ApiFunction.CreateCustomOpDomain, DOMAIN.encode())
            for dtype, name in OPERATORS.items():
                self._api.call(ApiFunction.CustomOpDomain_Add, domain, self._operator(name, dtype))
            self._domain = domain
        return self._api.raw(ApiFunction.AddCustomOpDomain, options, self._domain)

    def _operator(self, name: str, dtype: str) -> int:
        """Defines a custom operator that takes X and any tensors, and gives tensors of X's type."""
        text, type = ctypes.create_string_buffer(name.encode()), ELEMENT_TYPES[dtype]
        answers = {
            "GetName": ctypes.addressof(text),
            "GetExecutionProviderType": 0,  # the CPU
            "GetInputTypeCount": 2,
            "GetInputMemoryType": 0,
            "GetVariadicInputMinArity": 1,
            "GetVariadicInputHomogeneity": 0,
            "GetOutputTypeCount": 1,
            "GetOutputType": type,
            "GetOutputCharacteristic": capi.VARIADIC,
            "GetVariadicOutputMinArity": 1,
            "GetVariadicOutputHomogeneity": 1,
            "GetStartVersion": 1,
            "GetEndVersion": _LAST_VERSION,
        }
        operator = capi.CustomOp(
            version=capi.VERSION,
            **{key: self._callback(0, functools.partial(int, n)) for key, n in answers.items()},
            GetInputType=self._callback(2, lambda _, k: 0 if k else type),
            GetInputCharacteristic=self._callback(
                2, lambda _, k: capi.VARIADIC if k else capi.REQUIRED
            ),
            InferOutputShapeFn=self._callback(2, self._infer_shapes),
            CreateKernelV2=self._callback(4, self._create_kernel),
            KernelComputeV2=self._library.addresses["compute"],
            KernelDestroy=self._library.addresses["destroy"],
        )
        self._kept += text, operator
        return ctypes.addressof(operator)

    def _infer_shapes(self, _: int, context: int) -> None:
        """Gives ONNX Runtime the output shapes, so that it optimises the nodes downstream."""
        api, ticket = self._api, ctypes.c_int64()
        attribute = api.get(ApiFunction.ShapeInferContext_GetAttribute, context, TICKET.encode())
        api.get(ApiFunction.ReadOpAttr, attribute, _INTEGER_ATTRIBUTE, ctypes.byref(ticket), 8)
        if not (replacement := _pending.get(ticket.value)):
            return
        x = api.shape(api.get(ApiFunction.ShapeInferContext_GetInputTypeShape, context, 0))
        for index, shape in enumerate(replacement.output_shapes(x)):
            info = api.new_info(ELEMENT_TYPES[replacement.compute_dtype], shape)
            api.call(ApiFunction.ShapeInferContext_SetOutputTypeShape, context, index, info)
            api.raw(ApiFunction.ReleaseTensorTypeAndShapeInfo, info)

    def _create_kernel(self, _: int, __: int, info: int, result: int) -> None:
        ticket = self._api.get(ApiFunction.KernelInfoGetAttribute_int64, info, TICKET.encode())
        replacement, constant = _pending[ticket], functools.partial(self._constant, info)
        try:
            kernel = replacement.kernel(constant, self._api.address)
        except Exception as error:
            replacement.failure = str(error) or repr(error)
            raise
        ctypes.c_size_t.from_address(result).value = kernel

    def _constant(self, kernel_info: int, index: int) -> Array | None:
        """A view of an input, if ONNX Runtime has its value already."""
        api, known = self._api, ctypes.c_int()
        getter = ApiFunction.KernelInfoGetConstantInput_tensor
        value = api.get(getter, kernel_info, index, ctypes.byref(known))
        if not known.value:
            return None
        info = api.get(ApiFunction.GetTensorTypeAndShape, value)
        shape, type = api.dimensions(info), api.get(ApiFunction.GetTensorElementType, info)
        api.raw(ApiFunction.ReleaseTensorTypeAndShapeInfo, info)
        if type not in DTYPES:
            raise TypeError(f"a weight has the ONNX type {type}")
        dtype, data = dtype_named(DTYPES[type]), api.get(ApiFunction.GetTensorMutableData, value)
        memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(data)
        return np.frombuffer(memoryview(memory), dtype).reshape(shape)


_operators = functools.cache(_Operators)
