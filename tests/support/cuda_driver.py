"""A real GPU through CUDA's driver, with the methods of `la.sim.Gpu`, so that one test can use either."""

import ctypes
import re
from ctypes import byref, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p

import numpy as np

import layoutalg as la

# From cuda.h.
_DEVICE_ATTRIBUTES = {"kilohertz": 13, "cores": 16, "major": 75, "shared_bytes": 97}
_STATIC_SHARED_BYTES, _MOST_DYNAMIC_SHARED_BYTES = 1, 8
_CLUSTER_DIMENSION = 4
_MAP_BYTES, _MAP_ALIGNMENT = 128, 64


class DriverError(Exception):
    pass


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_uint64), ("value", c_uint * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint),
    )


def _call(name, *arguments):
    driver = ctypes.CDLL("libcuda.so.1")
    if status := getattr(driver, name)(*arguments):
        text = ctypes.c_char_p()
        driver.cuGetErrorName(status, byref(text))
        raise DriverError(f"{name}: {text.value.decode()}")


def _result(kind, name, *arguments):
    """Most calls give their result through their first argument."""
    _call(name, byref(result := kind()), *arguments)
    return result


def _xyz(size):
    return (size, 1, 1) if isinstance(size, int) else tuple(size)


def encode_tensor_map(tensor_map, address):
    room = np.zeros(_MAP_BYTES + _MAP_ALIGNMENT, np.uint8)
    encoded = room[-room.ctypes.data % _MAP_ALIGNMENT :][:_MAP_BYTES]
    kind, *modes = tensor_map.enums.values()
    steps = tensor_map.steps or (1,) * tensor_map.rank
    _call(
        "cuTensorMapEncodeTiled",
        c_void_p(encoded.ctypes.data),
        kind,
        tensor_map.rank,
        c_void_p(address + tensor_map.address),
        *((c_uint64 * 8)(*each) for each in (tensor_map.dims, tensor_map.strides)),
        *((c_uint * 8)(*each) for each in (tensor_map.box, steps)),
        *modes,
    )
    return encoded.tobytes()


class Device:
    """The first GPU. Buffers last as long as the process, unless they are freed."""

    def __init__(self):
        _call("cuInit", 0)
        self._context = _result(c_void_p, "cuDevicePrimaryCtxRetain", 0)
        _call("cuCtxSetCurrent", self._context)
        self.facts = {
            name: _result(c_int, "cuDeviceGetAttribute", code, 0).value
            for name, code in _DEVICE_ATTRIBUTES.items()
        }
        _call("cuDeviceGetName", name := ctypes.create_string_buffer(256), 256, 0)
        self.name = name.value.decode()
        self._arrays = {}

    def allocate(self, array, name=""):
        array = np.ascontiguousarray(array)
        address = _result(c_uint64, "cuMemAlloc_v2", c_size_t(array.nbytes))
        _call("cuMemcpyHtoD_v2", address, c_void_p(array.ctypes.data), c_size_t(array.nbytes))
        self._arrays[address.value] = array
        return address.value

    def read(self, address):
        array = np.empty_like(self._arrays[address])
        host, size = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
        _call("cuMemcpyDtoH_v2", host, c_uint64(address), size)
        return array

    def free(self, address):
        del self._arrays[address]
        _call("cuMemFree_v2", c_uint64(address))

    def load(self, ptx):
        """The only kernel of `ptx`, assembled by the driver. Any thread may call this."""
        _call("cuCtxSetCurrent", self._context)
        module = _result(c_void_p, "cuModuleLoadData", ptx.encode())
        name = re.search(r"\.entry\s+([\w$]+)", ptx)[1]
        return _result(c_void_p, "cuModuleGetFunction", module, name.encode())

    def launch(self, ptx, arguments, threads=128, **options):
        self.seconds(self.load(ptx), arguments, threads, **options)
        return la.Report([])

    def seconds(self, function, arguments, threads, grid=1, cluster=1, shared_bytes=None):
        """Runs a kernel that is loaded, and times it on the device."""
        if shared_bytes is None:
            static = _result(c_int, "cuFuncGetAttribute", _STATIC_SHARED_BYTES, function).value
            shared_bytes = self.facts["shared_bytes"] - static
        _call("cuFuncSetAttribute", function, _MOST_DYNAMIC_SHARED_BYTES, shared_bytes)
        attribute = _LaunchAttribute(_CLUSTER_DIMENSION, _xyz(cluster))
        is_cluster = _xyz(cluster) != (1, 1, 1)
        config = _LaunchConfig(
            _xyz(grid), _xyz(threads), shared_bytes, None, ctypes.pointer(attribute), is_cluster
        )
        values = [
            ctypes.create_string_buffer(
                one if isinstance(one, bytes) else one.to_bytes(8, "little")
            )
            for one in arguments
        ]
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        start, stop = (_result(c_void_p, "cuEventCreate", 0) for _ in range(2))
        _call("cuEventRecord", start, None)
        _call("cuLaunchKernelEx", byref(config), function, pointers, None)
        _call("cuEventRecord", stop, None)
        _call("cuCtxSynchronize")
        return _result(c_float, "cuEventElapsedTime", start, stop).value / 1000
