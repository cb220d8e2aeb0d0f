"""Places inside a module: attribute names, keys and indices, from the root down."""

from typing import Any

from flax import nnx

Path = tuple[Any, ...]

_FAMILIES: dict[type, type] = {list: list, nnx.List: list, tuple: tuple, dict: dict, nnx.Dict: dict}


def name_at(path: Path) -> str:
    """Attribute names and indices joined by dots. Different paths give different names."""
    return ".".join(str(part).replace("%", "%25").replace(".", "%2E") for part in path)


def describe(path: Path) -> str:
    return repr(name_at(path)) if path else "The module"


def follow(node: Any, path: list[Any]) -> Any:
    for key in path:
        parts = children(node)
        if key not in parts:
            raise ValueError(
                f"The config refers to {describe(tuple(path))}, which the module does not have. "
                "Has its class changed since?"
            )
        node = parts[key]
    return node


def children(node: Any) -> dict[Any, Any]:
    if is_container(node):
        return dict(node.items() if family(node) is dict else enumerate(node))
    if isinstance(node, nnx.Pytree):
        return {name: item for name, item in vars(node).items() if not is_internal(node, name)}
    return {}


def is_internal(node: Any, name: str) -> bool:
    """Flax's bookkeeping, Python's own attributes, and values that a cached property computed."""
    declared = getattr(type(node), name, None)
    return name.startswith(("_pytree__", "__")) or hasattr(declared, "attrname")


def family(node: Any) -> type | None:
    return _FAMILIES.get(type(node))


def is_container(node: Any) -> bool:
    return family(node) is not None
