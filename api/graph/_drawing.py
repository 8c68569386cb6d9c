"""What `get_graph()` gives: a graph's nodes and edges, to look at or to draw."""

from typing import Any, NoReturn

from foldline.kernel.errors import InvalidArgument
from foldline.kernel.plan import Plan
from foldline.projections.diagram import Node, Outline, mermaid


class Drawing:
    """`xray` opens subgraphs: all of them if True, or to that depth."""

    def __init__(self, plan: Plan, xray: bool | int = False) -> None:
        if not isinstance(xray, int) or xray < 0:
            raise InvalidArgument(f"xray is True, False or a depth from 0, not {xray!r}")
        self._plan = plan
        self._depth = None if xray is True else int(xray)
        outline = Outline(plan.shape, self._depth)
        self.nodes = {node.id: self._described(node) for node in outline.nodes()}
        self.edges = sorted(outline.edges, key=lambda edge: (edge.source, edge.target))

    def _described(self, node: Node) -> Node:
        """A node's own metadata is not in the logged shape."""
        path, _, name = node.id.rpartition(":")
        plan = self._plan.at(path.replace(":", "|"))
        own = plan.nodes[name].metadata if plan and name in plan.nodes else {}
        return node._replace(metadata={**own, **(node.metadata or {})} or None)

    def draw_mermaid(self, *, with_styles: bool = True) -> str:
        return mermaid(self._plan.shape, depth=self._depth, styles=with_styles)

    def to_json(self) -> dict[str, list[dict[str, Any]]]:
        nodes = [
            {"id": node.id, "data": {"name": node.name}}
            | ({"metadata": node.metadata} if node.metadata else {})
            for node in self.nodes.values()
        ]
        edges = [{key: value for key, value in edge._asdict().items() if value} for edge in self.edges]
        return {"nodes": nodes, "edges": edges}

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        """Jupyter draws Mermaid itself, so the graph is sent to no web service."""
        chart = self.draw_mermaid()
        return {"text/vnd.mermaid": chart, "text/markdown": f"```mermaid\n{chart}```", "text/plain": chart}

    def draw_mermaid_png(self, *args: Any, **options: Any) -> NoReturn:
        raise InvalidArgument(
            "Foldline draws only Mermaid text: use draw_mermaid(), or display(get_graph()) in a notebook"
        )

    draw_png = draw_ascii = print_ascii = draw_mermaid_png
