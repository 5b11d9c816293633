"""The gate's numbers, against each architecture's own kernel headers. The compiler does the comparing."""

import subprocess

import pytest

from kvpool_sidecar.transport.gate import seccomp

HEADERS = ("asm/unistd.h", "linux/audit.h", "linux/filter.h", "linux/ioctl.h", "linux/prctl.h", "linux/seccomp.h")


def mismatches(architecture, expected):
    source = [f"#include <{header}>" for header in HEADERS]
    source += [f'_Static_assert(({name}) == {value}ULL, "{name}");' for name, value in expected.items()]
    command = ["gcc", "-fsyntax-only", "-nostdinc", f"-I/usr/{architecture}-linux-gnu/include", "-xc", "-"]
    return subprocess.run(command, input="\n".join(source), text=True, capture_output=True).stderr


@pytest.mark.parametrize("architecture", seccomp.ARCHITECTURES)
def test_every_number_and_layout_is_the_kernels(architecture):
    audit_arch, numbers = seccomp.ARCHITECTURES[architecture]
    expected = {name: value for name, value in vars(seccomp).items() if name.startswith(("SECCOMP_", "PR_"))}
    expected |= {f"__NR_{name}": number for name, number in numbers.items()}
    expected |= {
        f"AUDIT_ARCH_{architecture.upper()}": audit_arch,
        "BPF_LD | BPF_W | BPF_ABS": seccomp._LOAD,
        "BPF_JMP | BPF_JEQ | BPF_K": seccomp._IF_EQUAL,
        "BPF_JMP | BPF_JGE | BPF_K": seccomp._IF_AT_LEAST,
        "BPF_RET | BPF_K": seccomp._RETURN,
        "__builtin_offsetof(struct seccomp_data, nr)": seccomp._NUMBER_OFFSET,
        "__builtin_offsetof(struct seccomp_data, arch)": seccomp._ARCH_OFFSET,
        "sizeof(struct sock_filter)": seccomp._INSTRUCTION.size,
        "sizeof(struct seccomp_notif)": seccomp._NOTIFICATION.size,
        "sizeof(struct seccomp_notif_resp)": seccomp._RESPONSE.size,
        "sizeof(struct seccomp_notif_addfd)": seccomp._ADD_FD.size,
    }

    assert set(seccomp.TRAPPED) <= numbers.keys()
    assert mismatches(architecture, expected) == ""


def test_one_architectures_numbers_fail_against_the_others_headers():
    assert "__NR_accept" in mismatches("aarch64", {"__NR_accept": seccomp.ARCHITECTURES["x86_64"].numbers["accept"]})
