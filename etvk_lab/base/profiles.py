"""Reads what a device offers: from a Vulkan profile, as `vulkaninfo --json` writes, or vkjson."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypedDict

from .errors import LabError, suggest
from .files import user_path

# Limits and features by their Vulkan names. A feature is 0 or 1, so more is always better.
Offer = dict[str, int]


class _Document(TypedDict):
    """A profile file: blocks of limits and features, and the profiles that name those blocks."""

    capabilities: dict[str, dict[str, Any]]
    profiles: dict[str, dict[str, list[Any]]]


# What every Vulkan device offers, and so what holds where a profile is silent.
VULKAN_MINIMUM: Offer = {
    "maxStorageBufferRange": 2**27,
    "maxImageDimension3D": 256,
    "maxComputeWorkGroupCount": 65535,
    "maxComputeSharedMemorySize": 16384,
    "maxComputeWorkGroupInvocations": 128,
    "maxPerStageDescriptorStorageBuffers": 4,
    "maxPerStageDescriptorStorageImages": 4,
    "shaderFloat16": 0,
    "storageBuffer16BitAccess": 0,
    "shaderInt8": 0,
    "storageBuffer8BitAccess": 0,
    "shaderInt64": 0,
    "subgroupSupportedOperations": 0,  # here 1 means arithmetic and shuffles
    "cooperativeMatrix": 0,
    "cooperativeMatrixWorkgroupScope": 0,
    "shaderIntegerDotProduct": 0,
}
_SUBGROUP_BITS = {"VK_SUBGROUP_FEATURE_ARITHMETIC_BIT": 4, "VK_SUBGROUP_FEATURE_SHUFFLE_BIT": 16}

# Android's baselines, with the figures of Khronos' Vulkan-Profiles at 9a121df3.
_ANDROID_2022 = VULKAN_MINIMUM | {"maxImageDimension3D": 512}
_ANDROID_15 = _ANDROID_2022 | {
    "maxPerStageDescriptorStorageBuffers": 12,
    "shaderFloat16": 1,
    "storageBuffer16BitAccess": 1,
    "shaderInt8": 1,
    "storageBuffer8BitAccess": 1,
    "subgroupSupportedOperations": 1,
}
BASELINES: dict[str, Offer] = {
    "android-2022": _ANDROID_2022,
    "android-2025": VULKAN_MINIMUM
    | {
        "maxImageDimension3D": 2048,
        "maxComputeWorkGroupInvocations": 256,
        "maxPerStageDescriptorStorageBuffers": 35,
        "maxPerStageDescriptorStorageImages": 8,
    },
    "android-15": _ANDROID_15,
    "android-16": _ANDROID_15
    | {"maxComputeWorkGroupInvocations": 256, "shaderIntegerDotProduct": 1},
}
# The names by which other profiles build on those.
_KHRONOS_NAMES = {
    "VP_ANDROID_vulkan_profile_2022": "android-2022",
    "VP_ANDROID_baseline_2022": "android-2022",
    "VP_ANDROID_vulkan_profile_2025": "android-2025",
    "VP_ANDROID_15_requirements": "android-15",
    "VP_ANDROID_15_minimums": "android-15",
    "VP_ANDROID_16_requirements": "android-16",
    "VP_ANDROID_16_minimums": "android-16",
}


def read_profile(path: str | os.PathLike[str], name: str | None = None) -> Offer:
    """What the profile `name` promises. By default, the one that no other in the file builds on."""
    path = user_path(path)
    try:
        document = _document(path)
        if "devices" in document:
            return vkjson_offer(document)
        profiles = document["profiles"]
        if name is None:
            bases = {base for profile in profiles.values() for base in profile.get("profiles", [])}
            name, *others = [name for name in profiles if name not in bases]
            if others:
                raise LabError(
                    f"{path.name} holds several profiles. Pass profile= with one of "
                    f"{', '.join(map(repr, profiles))}."
                )
        if name not in profiles:
            raise LabError(f"{path.name} has no profile {name!r}.{suggest(name, profiles)}")
        return _promised(path, document, name)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise LabError(
            f"{path.name} is not a whole Vulkan profile, such as `vulkaninfo --json` writes, nor "
            f"what `adb shell cmd gpu vkjson` prints ({type(error).__name__}: {error})."
        ) from None


def vkjson_offer(document: Mapping[str, Any]) -> Offer:
    """From Android's `cmd gpu vkjson`. ExecuTorch takes the first device."""
    device = document["devices"][0]
    if "maxImageDimension3D" not in device["properties"]["limits"]:
        raise KeyError("maxImageDimension3D")
    return _offer(device)


def _document(path: Path) -> _Document:
    try:
        return json.loads(path.read_bytes())  # from bytes, so that UTF-16 and a BOM are read too
    except OSError as error:
        raise LabError(f"Cannot read {path}: {error.strerror}.") from None


def _promised(path: Path, document: _Document, name: str) -> Offer:
    profile = document["profiles"][name]
    offers = [_base(path, document, base) for base in profile.get("profiles", [])]
    for entry in profile["capabilities"]:
        # A list holds alternatives, so only what all of them offer can be counted on.
        blocks = [entry] if isinstance(entry, str) else entry
        alternatives = [_offer(document["capabilities"][block]) for block in blocks]
        offers.append(_combine(min, alternatives))
    return _combine(max, offers)


def _base(path: Path, document: _Document, name: str) -> Offer:
    """A profile that another builds on: in the same file, in one beside it, or a baseline."""
    if name in document["profiles"]:
        return _promised(path, document, name)
    beside = path.with_name(f"{Path(name).name}.json")
    if beside.is_file():
        return _promised(beside, _document(beside), name)
    if name in _KHRONOS_NAMES:
        return BASELINES[_KHRONOS_NAMES[name]]
    raise LabError(f"{path.name} builds on the profile {name}. Put {beside.name} beside it.")


def _combine(choose: Callable[[Iterable[int]], int], offers: list[Offer]) -> Offer:
    return {key: choose(offer[key] for offer in offers) for key in VULKAN_MINIMUM}


def _offer(block: dict[str, Any]) -> Offer:
    offer = dict(VULKAN_MINIMUM)
    for key, value in _members(block):
        if key in ("subgroupSupportedOperations", "supportedOperations"):
            key, value = "subgroupSupportedOperations", _has_subgroup_operations(value)
        if key in offer:
            offer[key] = max(offer[key], int(min(value) if isinstance(value, list) else value))
    return offer


def _has_subgroup_operations(operations: float | list[str]) -> bool:
    if isinstance(operations, list):
        return set(_SUBGROUP_BITS) <= set(operations)
    return all(int(operations) & bit for bit in _SUBGROUP_BITS.values())


def _members(structure: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """A feature has one name, but several structures may hold it, so look in all of them."""
    for key, value in structure.items():
        if isinstance(value, dict):
            yield from _members(value)
        else:
            yield key, value
