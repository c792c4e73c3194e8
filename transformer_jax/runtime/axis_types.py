# FORWARD
# ruff: noqa: F401
from transformer_jax.runtime.mesh import (
    AnyMesh,
    Tree,
    as_auto,
    as_explicit,
    auto_mesh,
    axes_of,
    context_mesh,
    explicit_mesh_of,
    mesh_for_arrays,
    no_context_mesh,
    on_auto_mesh,
)
from transformer_jax.runtime.mesh import with_concrete_mesh as with_devices
