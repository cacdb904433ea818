"""Take a script's own forward hooks into its graph. A call of the module runs them, and the exporter does not."""

from typing import Any

import torch


def inline_hooks(module: Any) -> None:
    """A hook takes the module and a tuple of the arguments, and returns None to leave things as they are."""
    graph = module.forward.graph
    own, *arguments = graph.inputs()
    first = graph.prependNode(graph.create("prim::Constant", []))

    def call(hook: Any, *results: Any) -> Any:
        packed = graph.insertNode(graph.create("prim::TupleConstruct", arguments)).output()
        packed.setType(list(hook.graph.inputs())[1].type())
        (result,) = graph.insertGraph(hook.inlined_graph, [own, packed, *results])
        return None if isinstance(result.type(), torch._C.NoneType) else result

    for hook in module._forward_pre_hooks.values():
        with graph.insert_point_guard(first):
            if (result := call(hook)) is None:
                continue
            changed = [result]
            if isinstance(result.type(), torch.TupleType):
                changed = list(graph.insertNode(graph.create("prim::TupleUnpack", [result], len(arguments))).outputs())
        for old, new in zip(arguments, changed, strict=True):
            new.setType(old.type())
            old.replaceAllUsesAfterNodeWith(first, new)
        arguments = changed
    first.destroy()
    for hook in module._forward_hooks.values():
        if (result := call(hook, next(graph.outputs()))) is not None:
            graph.return_node().replaceInput(0, result)
    module._forward_pre_hooks.clear()
    module._forward_hooks.clear()
