"""The copier for a device, with or without vLLM. Needs torch and numpy alone."""

import importlib.util

from kvpool.engine.copies import device


def copier_for(torch_device, largest_page):
    """On a GPU, plans go through vLLM's kernels if it is installed, and else straight to the driver."""
    if torch_device.type == "cpu" or importlib.util.find_spec("vllm") is None:
        return device.copier_for(torch_device, device.DriverKernels)
    from kvpool.vllm.connector import KVPoolConnector

    return KVPoolConnector.worker_class.make_copier(torch_device, largest_page)
