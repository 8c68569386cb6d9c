"""What `get_graph()` gives: a graph's nodes and edges, to look at or to draw. Nothing leaves the machine."""

from collections.abc import Mapping
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from foldline.kernel.errors import InvalidArgument, MissingExtra
from foldline.kernel.plan import Plan
from foldline.projections import diagram


class Node(NamedTuple):
    id: str
    name: str
    data: Any  # the function or graph that it runs
    metadata: Mapping[str, Any] | None


def _library(name: str, what: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise MissingExtra("draw", what) from error


class Drawing:
    """`xray` opens subgraphs: all of them if True, or to that depth."""

    def __init__(self, plan: Plan, xray: bool | int = False) -> None:
        if not isinstance(xray, int) or xray < 0:
            raise InvalidArgument(f"xray is True, False or a depth from 0, not {xray!r}")
        self._plan = plan
        self._depth = None if xray is True else int(xray)
        outline = diagram.Outline(plan.shape, self._depth)
        self.nodes = {node.id: self._described(node) for node in outline.nodes()}
        self.edges = sorted(outline.edges, key=lambda edge: (edge.source, edge.target))

    def _described(self, node: diagram.Node) -> Node:
        """A node's function and its own metadata are not in the logged shape."""
        path, _, name = node.id.rpartition(":")
        plan = self._plan.at(path.replace(":", "|"))
        planned = plan.nodes.get(name) if plan else None
        metadata = {**(planned.metadata if planned else {}), **(node.metadata or {})}
        return Node(node.id, node.name, planned and planned.source, metadata or None)

    def draw_mermaid(self, *, with_styles: bool = True) -> str:
        return diagram.mermaid(self._plan.shape, depth=self._depth, styles=with_styles)

    def to_json(self) -> dict[str, list[dict[str, Any]]]:
        nodes = [
            {"id": node.id, "data": {"name": node.name}}
            | ({"metadata": node.metadata} if node.metadata else {})
            for node in self.nodes.values()
        ]
        edges = [{key: value for key, value in edge._asdict().items() if value} for edge in self.edges]
        return {"nodes": nodes, "edges": edges}

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        """Jupyter draws Mermaid itself."""
        chart = self.draw_mermaid()
        return {"text/vnd.mermaid": chart, "text/markdown": f"```mermaid\n{chart}```", "text/plain": chart}

    def draw_mermaid_png(
        self,
        output_file_path: str | PathLike[str] | None = None,
        *,
        background_color: str = "white",
        draw_method: object = None,
        max_retries: object = None,
        retry_delay: object = None,
    ) -> bytes:
        """The diagram as a PNG. The last three arguments steer LangGraph's web service, and are unused."""
        chart = _library("mermaidx", "draw_mermaid_png").render(self.draw_mermaid())
        picture: bytes = chart.png(background=background_color)
        if output_file_path is not None:
            Path(output_file_path).write_bytes(picture)
        return picture

    draw_png = draw_mermaid_png

    def draw_ascii(self) -> str:
        _library("grandalf", "draw_ascii")
        draw = _library("langchain_core.runnables.graph_ascii", "draw_ascii").draw_ascii
        return str(draw({node.id: node.name for node in self.nodes.values()}, self.edges))

    def print_ascii(self) -> None:
        print(self.draw_ascii())
