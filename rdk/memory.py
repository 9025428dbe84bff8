"""A setting for programs, not for the library: it changes the whole process."""

import ctypes
import platform


def reuse_freed_memory() -> None:
    """Have glibc keep large blocks, rather than unmap them and fault them in again.

    Model passes on the CPU allocate and free such blocks all the time.
    """
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(m_mmap_max, 0)
        libc.mallopt(m_trim_threshold, 2**31 - 1)


def release_freed_memory() -> None:
    """Give the system back what `reuse_freed_memory` has kept."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
