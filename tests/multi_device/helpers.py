import jax
from jax.sharding import AxisType, NamedSharding

# The ways to shard a batch, with the type of each one's mesh axis.
KINDS = {"auto": AxisType.Auto, "explicit": AxisType.Explicit, "shard_map": AxisType.Auto}


def data_mesh(axis_type):
    return jax.make_mesh((4,), ("data",), (axis_type,))


def two_by_two(axis_type=AxisType.Auto):
    return jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)


def placed(tree, mesh, spec):
    return jax.device_put(tree, NamedSharding(mesh, spec))


def device_ids(tree):
    return [sorted(device.id for device in leaf.devices()) for leaf in jax.tree.leaves(tree)]
