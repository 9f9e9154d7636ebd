"""Memory from the driver, which torch's allocator does not see: on the GPU and growing in place, or on the host."""

import ctypes
import functools
import itertools
import weakref
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import torch
from torch import Tensor

_OUT_OF_MEMORY = 2
_SUPPORTS_VIRTUAL_MEMORY = 102
_PORTABLE_AND_MAPPED = 3
_PINNED, _ON_DEVICE, _READ_AND_WRITE = 1, 1, 3


class _Location(ctypes.Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class _AllocationProperties(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location", _Location),
        ("win32_metadata", c_void_p),
        ("flags", c_uint64),
    )


class _Access(ctypes.Structure):
    _fields_ = (("location", _Location), ("flags", c_int))


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if (status := getattr(_driver(), name)(*arguments)) == _OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(f"CUDA out of memory in {name}")
    if status:
        raise RuntimeError(f"{name} failed with CUDA error {status}")


def is_supported(device: torch.device) -> bool:
    answer = c_int()
    if device.type == "cuda":
        _call("cuDeviceGetAttribute", byref(answer), _SUPPORTS_VIRTUAL_MEMORY, device.index)
    return bool(answer.value)


class Reservation:
    """Addresses for `size` bytes. Only the committed ones, at the start, take memory and may be touched."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._location = _Location(_ON_DEVICE, device.index)
        self._properties = _AllocationProperties(_PINNED, 0, self._location)
        granularity, self._address = c_size_t(), c_uint64()
        _call("cuMemGetAllocationGranularity", byref(granularity), byref(self._properties), 0)
        self._granularity = granularity.value
        size = self._rounded(max(size, 1))
        _call("cuMemAddressReserve", byref(self._address), c_size_t(size), c_size_t(0), c_uint64(0), c_uint64(0))
        self._ends = [0]  # of the mappings
        stream = torch.cuda.current_stream(device)
        weakref.finalize(self, _release, self._address.value, size, self._ends, stream).atexit = False
        data = (self._address.value, False)
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": data, "version": 2}

    def tensor(self) -> Tensor:
        """All of the bytes. It keeps the reservation alive. Commit some first, since torch looks at the first."""
        return torch.as_tensor(self, device=torch.device("cuda", self._location.id))

    def commit(self, size: int) -> None:
        """Gives the first `size` bytes memory, without waiting for the device."""
        start, end = self._ends[-1], self._rounded(max(size, 1))
        if end <= start:
            return
        address, length, handle = c_uint64(self._address.value + start), c_size_t(end - start), c_uint64()
        create = functools.partial(_call, "cuMemCreate", byref(handle), length, byref(self._properties), c_uint64(0))
        try:
            try:
                create()
            except torch.OutOfMemoryError:
                torch.cuda.empty_cache()
                create()
            self._ends.append(end)
            _call("cuMemMap", address, length, c_size_t(0), handle, c_uint64(0))
        finally:
            if handle.value:
                _driver().cuMemRelease(handle)  # the mapping holds the memory
        _call("cuMemSetAccess", address, length, byref(_Access(self._location, _READ_AND_WRITE)), c_size_t(1))

    def _rounded(self, size: int) -> int:
        return size + -size % self._granularity


def _release(address: int, size: int, ends: list[int], stream: torch.cuda.Stream) -> None:
    stream.synchronize()  # unmapping does not wait for the work that uses the memory
    for start, end in itertools.pairwise(ends):
        _driver().cuMemUnmap(c_uint64(address + start), c_size_t(end - start))
    _driver().cuMemAddressFree(c_uint64(address), c_size_t(size))


class MappedHostMemory:
    """Pinned bytes at the same address on the host and the GPU. Torch's own would be rounded up to a power of two."""

    def __init__(self, size: int, device: torch.device) -> None:
        address = c_void_p()
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # gives this thread the device's context
            try:
                _call("cuMemHostAlloc", byref(address), c_size_t(size), _PORTABLE_AND_MAPPED)
            except torch.OutOfMemoryError:
                raise MemoryError(f"the host has no {size / 2**30:.1f} GiB of memory to pin for a table") from None
        weakref.finalize(self, _free_on_host, address, device).atexit = False
        data = (address.value, False)
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": data, "version": 2}


def _free_on_host(address: c_void_p, device: torch.device) -> None:
    torch.cuda.synchronize(device)
    _driver().cuMemFreeHost(address)
