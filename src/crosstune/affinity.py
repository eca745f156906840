"""Takes back the cores that an OpenMP library has cut a thread off from.

With OMP_PROC_BIND or a setting like it, OpenMP pins the thread that loads it, as `import torch`
does, to one core. Every thread and process that this thread starts would inherit that one core.
"""

from __future__ import annotations

import ctypes
import os
import re
import threading
from pathlib import Path

_SETTINGS = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"
_LIBRARY = re.compile(rb"/.*/lib[gi]?omp[^/\n]*\.so[.\d]*$", re.MULTILINE)


class _Handled(threading.local):
    """The libraries that this thread has dealt with. A later pinning is the user's, and stays."""

    paths: frozenset[bytes] = frozenset()


_handled = _Handled()


def undo_openmp_pinning() -> None:
    """Lets the calling thread run on all of OpenMP's places, if it is pinned to one of them.

    By default those are the cores that the process had before. OpenMP's other threads stay pinned.
    """
    if not any(name in os.environ for name in _SETTINGS):
        return
    paths = frozenset(_LIBRARY.findall(Path("/proc/self/maps").read_bytes()))
    each_library = [_places(os.fsdecode(path)) for path in paths - _handled.paths]
    _handled.paths, pinned = paths, os.sched_getaffinity(0)
    places = [place for places in each_library if pinned in places for place in places]
    if places:
        os.sched_setaffinity(0, set().union(*places))


def _places(path: str) -> list[set[int]]:
    """The sets of cores that a loaded OpenMP library pins its threads to."""
    try:
        library = ctypes.CDLL(path, os.RTLD_NOLOAD)
        count = library.omp_get_num_places()
    except (AttributeError, OSError):  # Another library with such a name, or one before OpenMP 4.5.
        return []
    places = []
    for number in range(count):
        cores = (ctypes.c_int * library.omp_get_place_num_procs(number))()
        library.omp_get_place_proc_ids(number, cores)
        places.append(set(cores))
    return places


# A model starts its threads anew in the child of a fork, which may come after `import torch`.
os.register_at_fork(after_in_child=undo_openmp_pinning)
