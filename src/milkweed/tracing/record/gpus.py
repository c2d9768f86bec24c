"""Asks NVIDIA's driver how busy the node's GPUs are."""

import ctypes
from contextlib import suppress

SUCCESS = 0


class Gpus:
    """The NVIDIA GPUs that this process may see. There are none if the driver's library is missing."""

    def __init__(self) -> None:
        self._handles: list[ctypes.c_void_p] = []
        with suppress(OSError, AttributeError):  # The library is missing, or too old.
            self._nvml, count = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_uint()
            if self._nvml.nvmlInit_v2() == SUCCESS:
                self._nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
            for index in range(count.value):
                handle = ctypes.c_void_p()
                # This fails for a GPU that belongs to another job.
                if self._nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)) == SUCCESS:
                    self._handles.append(handle)

    def loads(self) -> list[tuple[float, int]]:
        """Returns the percentage of time busy and the bytes in use, for each GPU that answers."""
        loads: list[tuple[float, int]] = []
        rates, memory = (ctypes.c_uint * 2)(), (ctypes.c_ulonglong * 3)()
        for handle in self._handles:
            if (
                self._nvml.nvmlDeviceGetUtilizationRates(handle, rates) == SUCCESS
                and self._nvml.nvmlDeviceGetMemoryInfo(handle, memory) == SUCCESS
            ):
                (busy, _memory_busy), (_total, _free, used) = rates, memory
                loads.append((busy, used))
        return loads
