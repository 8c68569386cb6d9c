// The graph, with the path taken marked.
import { cut, nodeName, number, words } from "./format.js";
import { Empty, html, iconPath } from "./parts.js";
import dagre from "./vendor/dagre.js";
import { useMemo } from "./vendor/hooks.js";

const MOST = 300; // nodes and edges; laying out more would stall the page
const ANYWHERE = { name: "", visits: 0 };
const ruler = new OffscreenCanvas(1, 1).getContext("2d");
ruler.font = "500 13px Inter, system-ui, sans-serif";

const isEnd = (name) => name === "__start__" || name === "__end__";
const short = (text) => cut(text, 30);
const caption = (name) => short(nodeName(name) || "any node");

function layOut(nodes, edges) {
  const graph = new dagre.graphlib.Graph({ multigraph: true });
  graph.setGraph({ nodesep: 26, ranksep: 30, edgesep: 16, marginx: 14, marginy: 10 });
  const ids = new Map(nodes.map((node, index) => [node.name, `n${index}`]));
  for (const { name } of nodes) {
    const width = ruler.measureText(caption(name)).width;
    graph.setNode(ids.get(name), isEnd(name) ? { width: 62, height: 24 } : { width: Math.max(width + 58, 104), height: 34 });
  }
  const named = edges.map((edge, index) => ({ v: ids.get(edge.source), w: ids.get(edge.target), name: `e${index}` }));
  edges.forEach(({ label }, index) =>
    graph.setEdge(named[index], label ? { width: ruler.measureText(short(label)).width * 0.9 + 8, height: 16, labelpos: "c" } : {}));
  dagre.layout(graph);
  return { ...graph.graph(), boxes: nodes.map(({ name }) => graph.node(ids.get(name))), lines: named.map((edge) => graph.edge(edge)) };
}

// A curve that leaves the first point, bends at the inner ones and arrives at the last.
function curve([first, ...rest]) {
  const bends = rest.slice(0, -1).map((point, index, inner) => {
    const next = rest[index + 1];
    const end = index === inner.length - 1 ? next : { x: (point.x + next.x) / 2, y: (point.y + next.y) / 2 };
    return `Q${point.x} ${point.y} ${end.x} ${end.y}`;
  });
  return `M${first.x} ${first.y}${bends.join("") || `L${rest[0].x} ${rest[0].y}`}`;
}

const Edge = ({ edge, line }) => html`<g class=${`edge ${edge.kind} ${edge.taken ? "taken" : ""}`} data-from=${edge.source} data-to=${edge.target}>
  <path d=${curve(line.points)} marker-end=${edge.taken ? "url(#taken)" : "url(#untaken)"} />
  ${edge.label && html`<text x=${line.x} y=${line.y}>${short(edge.label)}</text>`}
</g>`;

function Node({ node: { name, visits, standing, subgraph }, box: { x, y, width, height } }) {
  const end = isEnd(name);
  const icon = !end && (standing ?? (visits > 0 && "check"));
  const told = standing === "handled" ? "Failed, and its error handler took over" : standing ? words(standing) : visits ? `Visits: ${number(visits)}` : "Not visited";
  return html`<g class=${`node ${end ? "end" : ""} ${visits ? "visited" : ""}`} data-name=${name} data-tone=${standing}
    transform=${`translate(${x - width / 2} ${y - height / 2})`}>
    <title>${nodeName(name)}${subgraph && " (subgraph)"}: ${told}</title>
    ${subgraph && html`<rect x="3" y="3" width=${width} height=${height} rx="8" />`}
    <rect width=${width} height=${height} rx=${end ? height / 2 : 8} />
    ${icon && html`<path class="mark" d=${iconPath(icon)} transform="translate(11 10) scale(.58)" />`}
    <text x=${width / 2 + (icon ? 8 : 0)} y=${height / 2}>${caption(name)}</text>
    ${visits > 1 && html`<text class="times" x=${width - 2} y="-6">×${number(visits)}</text>`}
  </g>`;
}

export function Diagram({ graph }) {
  const edges = graph.edges.filter((edge) => edge.target || !graph.edges.some((other) => other.source === edge.source && other.taken));
  const nodes = edges.some((edge) => !edge.target) ? [...graph.nodes, ANYWHERE] : graph.nodes;
  const shape = JSON.stringify([nodes.map((node) => node.name), edges.map((edge) => [edge.source, edge.target, edge.label])]);
  const layout = useMemo(() => nodes.length + edges.length <= MOST && layOut(nodes, edges), [shape]);
  if (!layout) return html`<${Empty}>With ${number(nodes.length)} nodes and ${number(edges.length)} edges, this graph is too large to draw here.<//>`;
  const visited = nodes.filter((node) => node.visits).map((node) => nodeName(node.name));
  return html`<div class="diagram" tabindex="0" role="img" aria-label=${`The graph. Visited: ${visited.join(", ") || "nothing yet"}.`}>
    <svg viewBox=${`0 0 ${layout.width} ${layout.height}`} width=${layout.width} style=${{ minWidth: `${layout.width * 0.7}px` }}>
      <defs>${["taken", "untaken"].map((id) => html`<marker id=${id} viewBox="0 0 8 8" refX="7" refY="4" markerWidth="7" markerHeight="7"
        markerUnits="userSpaceOnUse" orient="auto"><path d="M0 0L8 4L0 8z" /></marker>`)}</defs>
      ${edges.map((edge, index) => html`<${Edge} edge=${edge} line=${layout.lines[index]} />`)}
      ${nodes.map((node, index) => html`<${Node} node=${node} box=${layout.boxes[index]} />`)}
    </svg>
  </div>`;
}
