"""Finds the processes of a run by name, while others of its processes may be ending."""

import contextlib

import psutil


def descendants_named(process, is_wanted):
    found = []
    for each in psutil.Process(process.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if is_wanted(each.name()):
                found.append(each)
    return found


def sidecars_of(process):
    return descendants_named(process, lambda name: name.startswith("gradkeel-side"))
