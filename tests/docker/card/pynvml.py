"""Stands in for NVIDIA's library on a worker's path, so that the dashboard's GPU panels have a card to show."""

from types import SimpleNamespace


class NVMLError(Exception):
    pass


def nvmlInit():
    pass


def nvmlShutdown():
    pass


def nvmlDeviceGetCount():
    return 1


def nvmlDeviceGetHandleByIndex(index):
    return index


def nvmlDeviceGetUUID(card):
    return f"GPU-{card}"


def nvmlDeviceGetUtilizationRates(card):
    return SimpleNamespace(gpu=50)


def nvmlDeviceGetMemoryInfo(card):
    return SimpleNamespace(used=2**30, total=2**33)
