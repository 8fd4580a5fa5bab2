// This worker lays out a graph apart from the page, which a large one would freeze.
import { Graph, layout } from "../../vendor/dagre.js";

const ARROW = 7;
// dagre makes a node for each rank that an edge passes, so a large graph's long edges go straight.
const LARGE = 800;
const LONGEST_ROUTED = 4;
// dagre recurses along paths, and goes through all nodes for each rank, so it gets a band at a time.
const RANKS_IN_A_BAND = 40;
const MARGIN = { x: 28, y: 12 };

function depths(nodes) {
  const byId = new Map(nodes.map((node) => [node.id, node]));
  const found = new Map();
  function depth(id) {
    if (!found.has(id)) {
      found.set(id, 0);
      found.set(id, 1 + Math.max(-1, ...byId.get(id).needs.map(depth)));
    }
    return found.get(id);
  }
  nodes.forEach((node) => depth(node.id));
  return found;
}

const axes = (isSideways) =>
  isSideways ? ["x", "y", "width", "height"] : ["y", "x", "height", "width"];

/** Draws an edge, which is straight while it passes other boxes, and curved between them. */
function route(from, to, bends, isSideways, gap) {
  const [along, across, size] = axes(isSideways);
  const at = (far, wide) => (isSideways ? `${far} ${wide}` : `${wide} ${far}`);
  const end = to[along] - to[size] / 2;
  // Bends alternate between the middle of a gap and the middle of a rank.
  const stretches = bends.flatMap((bend, n) =>
    n % 2 ? [[bends[n - 1][along] + gap / 2, bends[n + 1][along] - gap / 2, bend[across]]] : [],
  );
  let [far, wide] = [from[along] + from[size] / 2, from[across]];
  let path = `M${at(far, wide)}`;
  for (const [start, stop, next] of [...stretches, [end - ARROW, end, to[across]]]) {
    const middle = (far + start) / 2;
    path += `C${at(middle, wide)} ${at(middle, next)} ${at(start, next)}L${at(stop, next)}`;
    [far, wide] = [stop, next];
  }
  return path;
}

/** Moves the bands' boxes and bends to lie one after another. Gives the size of the whole. */
function stack(bands, isSideways, gap) {
  const [along, across, length, breadth] = axes(isSideways);
  const broadest = Math.max(...bands.map((band) => band.graph()[breadth]));
  let far = MARGIN[along];
  for (const band of bands) {
    const boxes = band.nodes().map((id) => band.node(id));
    for (const point of [...boxes, ...band.edges().flatMap((edge) => band.edge(edge).points)]) {
      point[along] += far;
      point[across] += MARGIN[across] + (broadest - band.graph()[breadth]) / 2;
    }
    far += band.graph()[length] + gap;
  }
  return { [length]: far - gap + MARGIN[along], [breadth]: broadest + 2 * MARGIN[across] };
}

onmessage = ({ data: nodes }) => {
  const depth = depths(nodes);
  const ranks = [];
  for (const node of nodes) (ranks[depth.get(node.id)] ??= []).push(node);
  // Names are wide, so many steps side by side read better as a column.
  const isSideways = ranks.some((rank) => rank.length > 4);
  const widest = Math.max(...nodes.map((node) => node.width));
  // Of equal choices, dagre puts the later edge first.
  const pairs = nodes.flatMap((node) => node.needs.map((need) => [need, node.id])).reverse();
  const span = ([from, to]) => depth.get(to) - depth.get(from);
  const isLarge = pairs.reduce((sum, pair) => sum + span(pair), 0) > LARGE;
  const gap = isSideways ? 72 : 42;
  const bands = Array.from({ length: Math.ceil(ranks.length / RANKS_IN_A_BAND) }, () =>
    new Graph()
      .setDefaultEdgeLabel(() => ({}))
      .setGraph({
        rankdir: isSideways ? "LR" : "TB",
        ranker: isLarge ? "tight-tree" : "network-simplex",
        nodesep: isSideways ? 14 : 28,
        ranksep: gap,
      }),
  );
  const bandOf = (id) => bands[Math.floor(depth.get(id) / RANKS_IN_A_BAND)];
  for (const { id, width, height } of nodes) {
    bandOf(id).setNode(id, { width: isSideways ? widest : width, height });
  }
  for (const [from, to] of pairs.filter((pair) => !isLarge || span(pair) <= LONGEST_ROUTED)) {
    if (bandOf(from) === bandOf(to)) bandOf(to).setEdge(from, to);
  }
  for (const band of bands) layout(band);
  const box = (id) => bandOf(id).node(id);
  postMessage({
    ...stack(bands, isSideways, gap),
    boxes: nodes.map(({ id }) => box(id)),
    edges: pairs.map(([from, to]) => {
      const bends = bandOf(to).edge(from, to)?.points.slice(1, -1) ?? [];
      return { from, to, path: route(box(from), box(to), bends, isSideways, gap) };
    }),
  });
};
