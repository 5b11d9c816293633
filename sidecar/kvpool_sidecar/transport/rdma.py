"""Tell whether UCX moves bytes over RDMA. NIXL does not say.

UCX opens devices to look at them, so an open one proves nothing. It must also be one that UCX's variables select, and
an mlx5: NIXL's wheel has the library of no other.
"""

import os
from collections.abc import Mapping
from pathlib import Path

_FAMILIES = {"rc", "dc", "ud"}  # of transports, as in rc_x and dc_mlx5
_UNUSED = (
    "UCX_TLS asks for RDMA, but NIXL uses TCP. Only mlx5 devices (NVIDIA ConnectX) work. Check that the sidecar is "
    "given one, and that UCX_NET_DEVICES names it."
)


def uses_rdma(variables: Mapping[str, str], root: Path = Path("/")) -> bool:
    """Call this in the agent, once NIXL has started."""
    opened = (Path(os.path.realpath(fd)) for fd in (root / "proc/self/fd").iterdir())
    devices = [
        root / "sys/class/infiniband_verbs" / each.name for each in opened if each.match("dev/infiniband/uverbs*")
    ]
    return _allows_rdma(variables) and any(_is_mlx5(each) and _is_selected(each, variables) for each in devices)


def rdma_notice(variables: Mapping[str, str], network: str | None) -> str | None:
    asked = any(each == "ib" or _family(each) in _FAMILIES for each in variables.get("UCX_TLS", "").split(","))
    return _UNUSED if network == "tcp" and asked and not variables["UCX_TLS"].startswith("^") else None


def _allows_rdma(variables: Mapping[str, str]) -> bool:
    listed = variables.get("UCX_TLS", "all")
    names = set(listed.removeprefix("^").split(","))
    if listed.startswith("^"):
        return "ib" not in names and not names >= _FAMILIES
    return bool(names & {"all", "ib"}) or any(
        _family(name) in _FAMILIES and not name.endswith(":aux") for name in names
    )


def _family(transport: str) -> str:
    return transport.lstrip("\\").partition("_")[0]


def _is_mlx5(device: Path) -> bool:
    return Path(os.path.realpath(device / "device/driver")).name.startswith("mlx5")


def _is_selected(device: Path, variables: Mapping[str, str]) -> bool:
    listed = variables.get("UCX_NET_DEVICES", "all")
    names = {each.partition(":")[0] for each in listed.removeprefix("^").split(",")}
    return listed == "all" or ((device / "ibdev").read_text().strip() in names) != listed.startswith("^")
