"""The "normops" backend of ``torch.compile``. Importing this package registers it."""

from typing import Any

from torch._dynamo.backends.registry import register_backend
from torch.fx import GraphModule

from torch_normops._backend.rewriting import rewrite


def normops(
    graph_module: GraphModule,
    example_inputs: list[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """Rewrites the graph and hands it to Inductor, with ``torch.compile``'s mode and options."""
    from torch import _inductor  # not sooner: Inductor may be what is importing Dynamo

    rewrite(graph_module)
    settings = (_inductor.list_mode_options(mode) if mode else {}) | (options or {})
    settings = {name.replace("-", "_"): value for name, value in settings.items()}
    return _inductor.compile(graph_module, example_inputs, settings)


register_backend(normops)
