"""A device's limits: by hand, by a baseline's name, and from a Vulkan profile."""

import json

import pytest

import etvk_lab as lab
from etvk_lab.gpu.adapter import choose


def block(features=None, **limits):
    return {
        "features": {"VkPhysicalDeviceVulkan12Features": features or {}},
        "properties": {"VkPhysicalDeviceProperties": {"limits": limits}},
    }


def write(path, profiles, encoding="utf-8", **capabilities):
    path.write_text(json.dumps({"profiles": profiles, "capabilities": capabilities}), encoding)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_device_report_is_read(tmp_path, encoding):
    device = block(
        {"shaderFloat16": True, "storageBuffer16BitAccess": True, "shaderInt8": True},
        maxImageDimension3D=2048,
        maxStorageBufferRange=2**32 - 1,
        maxComputeWorkGroupCount=[2**31 - 1, 70000, 80000],
        maxComputeSharedMemorySize=32768,
        maxComputeWorkGroupInvocations=1024,
        maxPerStageDescriptorStorageBuffers=31,
        maxPerStageDescriptorStorageImages=256,
    )
    device["properties"]["VkPhysicalDeviceSubgroupProperties"] = {"supportedOperations": 0xFF}
    path = write(tmp_path / "d.json", {"D": {"capabilities": ["it"]}}, encoding, it=device)
    without = {"int8", "int64", "cooperative_matrix", "cooperative_matrix2", "integer_dot_product"}
    expected = lab.Limits(2**32 - 1, 2048, 70000, without, 32768, 1024, 31, 256)
    assert lab.Limits.from_json(path) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])  # PowerShell redirects as UTF-16
def test_a_phones_vkjson_is_read(tmp_path, encoding):
    """It writes every number as a float, and a feature as 0 or 1."""
    limits = {"maxImageDimension3D": 2048.0, "maxComputeWorkGroupCount": [70000.0] * 3}
    device = {
        "properties": {"limits": limits | {"maxStorageBufferRange": 2.0**29}},
        "features": {"shaderInt64": 0.0},
        "subgroupProperties": {"supportedOperations": 191.0},
        "16bitStorageFeatures": {"storageBuffer16BitAccess": 1.0},
        "core12": {"features": {"shaderFloat16": 1.0, "shaderInt8": 1.0}},
    }
    path = tmp_path / "phone.json"
    path.write_text(json.dumps({"apiVersion": 4206592.0, "devices": [device]}), encoding)
    found = lab.Limits.from_json(path)
    assert (found.max_buffer_bytes, found.max_texture_extent) == (2**29, 2048)
    assert found.without & {"fp16", "int8", "int64", "subgroups"} == {"int8", "int64"}
    path.write_text('{"devices": []}')
    with pytest.raises(lab.LabError, match="vkjson"):
        lab.Limits.from_json(path)


def test_a_profile_adds_to_its_bases_and_counts_on_the_weaker_alternative(tmp_path):
    write(
        tmp_path / "Middle.json",
        {"Middle": {"profiles": ["VP_ANDROID_15_requirements"], "capabilities": ["more"]}},
        more=block(maxComputeSharedMemorySize=32768, maxImageDimension3D=300),
    )
    path = write(
        tmp_path / "top.json",
        {"Top": {"profiles": ["Middle"], "capabilities": [["a", "b"]]}},
        a=block({"shaderInt64": True}, maxComputeWorkGroupInvocations=512),
        b=block(maxComputeWorkGroupInvocations=256),
    )
    limits = lab.Limits.from_json(path)
    assert (limits.max_texture_extent, limits.max_shared_bytes) == (512, 32768)
    assert (limits.max_threads, limits.max_buffer_bindings) == (256, 12)
    assert "int64" in limits.without and "fp16" not in limits.without

    (tmp_path / "Middle.json").unlink()
    with pytest.raises(lab.LabError, match=r"Put Middle\.json beside it"):
        lab.Limits.from_json(path)


def test_one_of_several_profiles_is_chosen_by_name(tmp_path):
    profiles = {"A": {"capabilities": ["a"]}, "B": {"capabilities": ["b"]}}
    path = write(tmp_path / "two.json", profiles, a=block(), b=block(maxImageDimension3D=999))
    with pytest.raises(lab.LabError, match="'A', 'B'"):
        lab.Limits.from_json(path)
    assert lab.Limits.from_json(path, "B").max_texture_extent == 999


@pytest.mark.parametrize("text", ["", "[1]", '{"profiles": {}}', '{"profiles": {"A": {"capa'])
def test_another_file_is_refused(tmp_path, text):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(lab.LabError, match="not a whole Vulkan profile"):
        lab.Limits.from_json(tmp_path / "other.json")


def test_a_baseline_lowers_a_device_and_a_higher_limit_does_not_raise_it():
    own = choose(None).capabilities
    small = own.within(lab.Limits.named("android-2022"))
    assert (small.max_texture_extent, small.max_shared_bytes) == (512, 16384)
    assert (small.max_threads, max(small.max_workgroup_size)) == (128, 128)
    assert (small.max_buffer_bindings, small.max_image_bindings, small.fp16) == (4, 4, False)
    assert own.within(lab.Limits(max_threads=2**20, max_shared_bytes=2**30)) == own
    with pytest.raises(lab.LabError, match="Did you mean 'android-2025'"):
        lab.Limits.named("android2025")


def test_a_baseline_is_saved_with_a_graph(tmp_path):
    graph = lab.Graph()
    graph.output(graph.op("relu", graph.input("x", (3,))))
    graph.save(tmp_path / "g.etvk", limits="android-15")
    assert lab.load(tmp_path / "g.etvk").options == {"limits": lab.Limits.named("android-15")}
