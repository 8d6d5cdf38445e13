"""The process's one Vulkan instance, and the validation layer's reports."""

from __future__ import annotations

import functools
import os
import sys
from pathlib import Path
from typing import Any

from ..base import platforms
from ..base.errors import LabError
from .api import NULL, chain, check, enumerate_all, ffi, lib, struct, text, vk

NO_DRIVER = (
    "No Vulkan driver was found. Install your GPU's driver, or the CPU driver lavapipe: "
    "`apt install mesa-vulkan-drivers`, or conda-forge's `mesa-lavapipe`. A Mac's GPU needs "
    "conda-forge's `mesa-kosmickrisp`, or the Vulkan SDK."
)
NO_VALIDATION = (
    "The validation layer, which the tests need, is missing: `apt install "
    "vulkan-validationlayers`, or conda-forge's `vulkan-validation-layers`."
)
FORKED = (
    "This process was forked from one that uses Vulkan, which does not survive a fork. Start "
    'workers with mp_context=multiprocessing.get_context("spawn").'
)
_LAYER = "VK_LAYER_KHRONOS_validation"
_FEATURES = "VK_EXT_validation_features"
_PORTABILITY = "VK_KHR_portability_enumeration"

validation_messages: list[str] = []
_validate = False
_process: int | None = None  # the one that loaded the drivers


def enable_validation() -> None:
    """Run under the validation layer, with synchronisation checks. Call before any device opens."""
    global _validate
    if _process and not _validate:
        raise LabError("Validation must be enabled before the first device is opened.")
    _validate = True
    # Without this, a recent layer does not look at what shaders read and write.
    os.environ["VK_LAYER_SYNCVAL_SHADER_ACCESSES_HEURISTIC"] = "1"
    # Otherwise ten reports that `_report` drops would silence the true ones of their kind.
    os.environ["VK_LAYER_ENABLE_MESSAGE_LIMIT"] = "0"


@ffi.callback("PFN_vkDebugUtilsMessengerCallbackEXT")
def _report(severity: int, kind: int, data: Any, user: Any) -> int:
    message = text(data.pMessage)
    # The layer does not know the tensor loads and stores of cooperative matrix 2. It takes a buffer
    # that only they reach for one whose layout changes, which no buffer's can.
    if not ("writes to VkBuffer" in message and "but layout transition does" in message):
        validation_messages.append(message)
    return 0


def has_validation() -> bool:
    instance()  # which sets the search paths
    layers = enumerate_all(lib.vkEnumerateInstanceLayerProperties, "VkLayerProperties")
    return any(text(layer.layerName) == _LAYER for layer in layers)


def function(name: str) -> Any:
    """An extension's function, which the loader does not export."""
    return ffi.cast(f"PFN_{name}", lib.vkGetInstanceProcAddr(instance(), name.encode()))


def check_process() -> None:
    if _process not in (None, os.getpid()):
        raise LabError(FORKED)


@functools.cache
def instance() -> Any:
    global _process
    platforms.announce_drivers(Path(sys.prefix), os.environ)
    if "LP_NATIVE_VECTOR_WIDTH" in os.environ:
        # Lavapipe's disk cache ignores the width, and code built for another one crashes.
        os.environ.setdefault("MESA_SHADER_CACHE_DISABLE", "true")
    offered = enumerate_all(
        lib.vkEnumerateInstanceExtensionProperties, "VkExtensionProperties", NULL
    )
    # Drivers such as MoltenVK stay hidden from an instance that does not ask for them.
    portability = any(text(entry.extensionName) == _PORTABILITY for entry in offered)
    extensions = [_PORTABILITY] * portability + ["VK_EXT_debug_utils", _FEATURES] * _validate
    info = struct(
        "VkInstanceCreateInfo",
        flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR * portability,
        pApplicationInfo=struct(
            "VkApplicationInfo", pApplicationName="etvk_lab", apiVersion=vk.VK_MAKE_VERSION(1, 3, 0)
        ),
        enabledLayerCount=int(_validate),
        ppEnabledLayerNames=[_LAYER],
        enabledExtensionCount=len(extensions),
        ppEnabledExtensionNames=extensions,
    )
    if _validate:
        races = vk.VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT
        checks = {"enabledValidationFeatureCount": 1, "pEnabledValidationFeatures": [races]}
        chain(info, struct("VkValidationFeaturesEXT", **checks))
    handle = ffi.new("VkInstance*")
    code = lib.vkCreateInstance(info, NULL, handle)
    if code == vk.VK_ERROR_INCOMPATIBLE_DRIVER:
        raise LabError(NO_DRIVER)
    if code == vk.VK_ERROR_LAYER_NOT_PRESENT:
        raise LabError(NO_VALIDATION)
    check(code, "start")
    _process = os.getpid()
    if _validate:
        _listen(handle[0])
    return handle[0]


def _listen(handle: Any) -> None:
    name = "vkCreateDebugUtilsMessengerEXT"
    create = ffi.cast(f"PFN_{name}", lib.vkGetInstanceProcAddr(handle, name.encode()))
    info = struct(
        "VkDebugUtilsMessengerCreateInfoEXT",
        messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT
        | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT,
        messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
        pfnUserCallback=_report,
    )
    check(create(handle, info, NULL, ffi.new("VkDebugUtilsMessengerEXT*")), "attach validation")
