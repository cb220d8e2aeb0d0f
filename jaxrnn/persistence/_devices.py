"""Devices and shardings as JSON."""

from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from jaxrnn._placement import as_sharding

Placement = jax.Device | Mesh | Sharding


def encode_placement(value: Any) -> dict[str, Any]:
    if isinstance(value, NamedSharding):
        spec = [list(axes) if isinstance(axes, tuple) else axes for axes in value.spec]
        return {"kind": "named_sharding", **_encode_mesh(value.mesh), "spec": spec}
    if isinstance(value, Mesh):
        return {"kind": "mesh", **_encode_mesh(value)}
    if isinstance(value, Sharding):
        return {"kind": "single_device_sharding", "device": _name(*value.device_set)}
    return {"kind": "device", "device": _name(value)}


def decode_placement(fields: dict[str, Any]) -> Any:
    if fields["kind"] == "device":
        return _device(fields["device"])
    if fields["kind"] == "single_device_sharding":
        return as_sharding(fields["device"])
    mesh = Mesh(
        np.array([_device(name) for name in fields["devices"]]).reshape(fields["shape"]),
        tuple(fields["axis_names"]),
        axis_types=tuple(AxisType[name] for name in fields["axis_types"]),
    )
    if fields["kind"] == "mesh":
        return mesh
    spec = (tuple(axes) if isinstance(axes, list) else axes for axes in fields["spec"])
    return NamedSharding(mesh, PartitionSpec(*spec))


def _encode_mesh(mesh: Any) -> dict[str, Any]:
    return {
        "devices": [_name(device) for device in mesh.devices.flat],
        "shape": list(mesh.devices.shape),
        "axis_names": list(mesh.axis_names),
        "axis_types": [kind.name for kind in mesh.axis_types],
    }


def _name(device: Any) -> str:
    local = jax.local_devices(backend=device.platform)
    if device not in local:
        raise ValueError(f"{device} belongs to another host. Checkpoint this module with Orbax.")
    return f"{device.platform}:{local.index(device)}"


def _device(name: str) -> Any:
    return next(iter(as_sharding(name).device_set))
