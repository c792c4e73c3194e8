"""Meshes over stand-ins for the devices of GPU hosts and TPU slices."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

import transformer_jax as tj


@dataclasses.dataclass(frozen=True)
class Device:
    id: int
    platform: str
    device_kind: str
    slice_index: int
    process_index: int
    coords: tuple = ()
    core_on_chip: int = 0


def gpu_hosts(*cards):
    hosts = [host for host, count in enumerate(cards) for _ in range(count)]
    return [Device(number, "gpu", "NVIDIA H100", host, host) for number, host in enumerate(hosts)]


def tpu_slices(kind, sides, count=1):
    locations = itertools.product(range(count), itertools.product(*map(range, sides)))
    return [
        Device(number, "tpu", kind, slice_index, number // 4, coords)
        for number, (slice_index, coords) in enumerate(locations)
    ]


@pytest.fixture
def mesh_on(monkeypatch, use_devices):
    def make(devices, **axes):
        use_devices(len(devices))
        monkeypatch.setattr(jax, "devices", lambda: devices)
        grid = tj.make_mesh(**axes).devices
        assert sorted(device.id for device in grid.flat) == list(range(len(devices)))
        return grid

    return make


def slices_along(grid, axis):
    lines = grid.swapaxes(axis, -1).reshape(-1, grid.shape[axis])
    return {len({device.slice_index for device in line}) for line in lines}


@pytest.mark.parametrize(
    ("devices", "axes", "spans"),
    [
        (gpu_hosts(8, 8), {}, [2, 1, 1]),
        (gpu_hosts(8, 8), {"fsdp": 4, "tensor": 2}, [2, 1, 1]),
        (gpu_hosts(8, 8), {"fsdp": 16}, [1, 2, 1]),
        (gpu_hosts(4, 4, 4, 4), {"fsdp": 2, "tensor": 4}, [2, 2, 1]),
        (gpu_hosts(2, 2, 2), {"fsdp": 3}, [1, 3, 1]),
        (tpu_slices("TPU v6 lite", (4, 4, 1), 2), {"fsdp": 8, "tensor": 2}, [2, 1, 1]),
    ],
)
def test_data_spans_the_slices_first_and_tensor_stays_inside_one(devices, axes, spans, mesh_on):
    grid = mesh_on(devices, **axes)
    assert [slices_along(grid, axis) for axis in range(3)] == [{span} for span in spans]


@pytest.mark.parametrize(("kind", "sides"), [("TPU v6 lite", (4, 4, 1)), ("TPU v4", (4, 4, 4))])
@pytest.mark.parametrize("axes", [{"fsdp": 2}, {"fsdp": 8}, {"tensor": 2}])
def test_an_axis_may_take_a_part_of_a_tpus_side(kind, sides, axes, mesh_on):
    assert mesh_on(tpu_slices(kind, sides), **axes).shape[1:] == (axes.get("fsdp", 1), axes.get("tensor", 1))


def test_what_cannot_be_arranged_is_refused(mesh_on):
    with pytest.raises(tj.InputError, match=r"mesh\.tensor \(8\) must divide the 4 devices of one host"):
        mesh_on(gpu_hosts(4, 4), tensor=8)
    with pytest.raises(tj.InputError, match=r"as many devices, but they have \[2, 4\]"):
        mesh_on(gpu_hosts(4, 2))


def test_custom_sharding_rules_apply_before_the_defaults_and_are_refused_after_them(use_devices):
    use_devices(4)
    mesh, weights, rule = tj.make_mesh(fsdp=2, tensor=2), {"mine": np.ones((2, 2))}, ("mine", ("tensor", None))
    assert tuple(tj.shardings(weights, mesh, (rule, *tj.SHARDING_RULES))["mine"].spec) == ("tensor", None)
    with pytest.raises(tj.InputError, match="put your rules first"):
        tj.shardings(weights, mesh, (*tj.SHARDING_RULES, rule))
