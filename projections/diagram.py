"""A graph's logged shape as nodes and edges, and as a Mermaid flowchart."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from foldline.kernel.model import END, START

ANYWHERE = "__any__"
"""Stands for the targets of a router that declares none."""

_PLAIN_ID = re.compile(f"[a-z][a-z0-9_]*|{START}|{END}")
_KEYWORDS = re.compile(
    "call|class|click|constructor|default|direction|end|flowchart|graph|href|interpolate|root|style|subgraph|[ovx]"
)
# Mermaid reads Markdown, HTML and its own statements ("direction LR") even inside quotes.
_MARKUP = re.compile(r"[^\w ]|(?<![^\W_])_|_(?![^\W_])|(?<!\S) | $|(?<=direction) ")


class Node(NamedTuple):
    id: str  # inside a subgraph, `outer:inner`
    name: str
    metadata: Mapping[str, Any] | None = None


class Edge(NamedTuple):
    source: str
    target: str
    data: str | None = None  # the key of a router's path map
    conditional: bool = False


class Outline:
    """Subgraphs are opened to `depth`, or all of them with None."""

    def __init__(self, shape: Mapping[str, Any], depth: int | None = 0, prefix: str = "") -> None:
        self.members: list[Node | tuple[Node, Outline]] = [Node(prefix + START, START)]
        self.edges: list[Edge] = []
        ways_in, ways_out = {}, {}
        for drawn in shape["nodes"]:
            name = drawn["name"]
            node = Node(prefix + name, name, {"defer": True} if drawn.get("defer") else None)
            if drawn.get("subgraph") and depth != 0:
                inner = Outline(drawn["subgraph"], depth and depth - 1, f"{node.id}:")
                ways_in[name], ways_out[name] = inner._trim(f"{node.id}:")
                self.members.append((node, inner))
                self.edges += inner.edges
            else:
                self.members.append(node)
        edges = list(_edges(shape))
        if any(edge.target == ANYWHERE for edge in edges):
            self.members.append(Node(prefix + ANYWHERE, "any node"))
        self.members.append(Node(prefix + END, END))
        for edge in dict.fromkeys(edges):
            source = ways_out.get(edge.source, prefix + edge.source)
            self.edges.append(
                edge._replace(source=source, target=ways_in.get(edge.target, prefix + edge.target))
            )

    def _trim(self, prefix: str) -> tuple[str, str]:
        """Where a subgraph is entered and left. Its START and END are shown only if they fork or join."""
        way_in, way_out = prefix + START, prefix + END
        first = [edge for edge in self.edges if edge.source == way_in]
        if len(first) == 1 and not first[0].conditional:
            self.edges.remove(first[0])
            self.members.pop(0)
            way_in = first[0].target
        last = [edge for edge in self.edges if edge.target == way_out]
        if len(last) == 1 and not last[0].conditional:
            self.edges.remove(last[0])
            self.members.pop()
            way_out = last[0].source
        return way_in, way_out

    def nodes(self) -> Iterator[Node]:
        for member in self.members:
            yield from (member,) if isinstance(member, Node) else member[1].nodes()


def _edges(shape: Mapping[str, Any]) -> Iterator[Edge]:
    for edge in shape["edges"]:
        yield Edge(
            edge["source"], edge["target"] or ANYWHERE, edge["label"], edge["kind"] in ("route", "goto")
        )
    sources = {edge["source"] for edge in shape["edges"]}
    yield from (Edge(node["name"], END) for node in shape["nodes"] if node["name"] not in sources)


def mermaid(
    shape: Mapping[str, Any], taken: Iterable[str] = (), *, depth: int | None = 0, styles: bool = True
) -> str:
    """The nodes in `taken` are highlighted. Names that the shape does not have are passed over."""
    outline = Outline(shape, depth)
    ids: dict[str, str] = {}
    lines = ["graph TD;", *_declarations(outline, ids, "  ")]
    for edge in outline.edges:
        label = f"|{_quoted(edge.data)}|" if edge.data else ""
        lines.append(
            f"  {ids[edge.source]} {'-.->' if edge.conditional else '-->'}{label} {ids[edge.target]};"
        )
    if styles:
        lines += ["  classDef ends fill-opacity:0;", f"  class {START},{END} ends;"]
    if marked := [ids[name] for name in dict.fromkeys(taken) if name in ids]:
        lines += [
            "  classDef taken fill:#cdeccd,stroke:#2e7d32,color:#000;",
            f"  class {','.join(marked)} taken;",
        ]
    return "\n".join(lines) + "\n"


def _declarations(outline: Outline, ids: dict[str, str], indent: str) -> Iterator[str]:
    for member in outline.members:
        node, inner = (member, None) if isinstance(member, Node) else member
        plain = _PLAIN_ID.fullmatch(node.id) and not _KEYWORDS.fullmatch(node.id)
        id = ids[node.id] = node.id if plain else f"N{len(ids)}"
        label = _quoted(node.name.strip("_") if node.name in (START, END) else node.name)
        if inner is not None:
            yield f"{indent}subgraph {id} [{label}]"
            yield from _declarations(inner, ids, indent + "  ")
            yield f"{indent}end"
        else:
            yield f"{indent}{id}([{label}]);" if node.name in (START, END) else f"{indent}{id}({label});"


def _quoted(text: str) -> str:
    return '"' + _MARKUP.sub(lambda found: f"#{ord(found[0])};", text) + '"'
