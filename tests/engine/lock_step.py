"""Runs in a server's process: the two collectives that data parallel experts need, and that vLLM lacks on a CPU."""

import torch
from torch import distributed
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


def install():
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _all_gatherv, _reduce_scatterv


def _all_gatherv(communicator, tensors, dim=0, sizes=None):
    if isinstance(tensors, list):
        return [_all_gatherv(communicator, tensor, dim) for tensor in tensors]
    pieces = [None] * communicator.world_size
    distributed.all_gather_object(pieces, tensors.clone(), communicator.cpu_group)
    return torch.cat(pieces, dim)


def _reduce_scatterv(communicator, tensor, dim=-1, sizes=None):
    total = _all_gatherv(communicator, tensor[None]).sum(0)
    return total.split(sizes or tensor.shape[dim] // communicator.world_size, dim)[communicator.rank_in_group]
