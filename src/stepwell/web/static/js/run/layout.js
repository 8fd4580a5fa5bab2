import { useEffect, useState } from "../preact.js";

const [HEIGHT, MAP_HEIGHT] = [56, 90];

const widthFor = ({ id }) => Math.min(Math.max(216, 110 + 8 * id.length), 460);

/** Returns `{width, height, boxes, edges}` or `{failed}`, anew only if the shape changes. */
export function useLayout(steps) {
  // Numbers stand for the ids, as dagre would take a step named `constructor` for its own.
  const numbers = new Map(steps.map((step, n) => [step.id, `${n}`]));
  // Most boxes have one width, so that they line up. A few long names don't widen them all.
  const usual = steps.map(widthFor).sort((a, b) => a - b)[Math.floor(0.75 * steps.length)];
  const nodes = steps.map((step, n) => ({
    id: `${n}`,
    width: Math.max(usual, widthFor(step)),
    height: step.items ? MAP_HEIGHT : HEIGHT,
    needs: step.needs.filter((need) => numbers.has(need)).map((need) => numbers.get(need)),
  }));
  const [layout, setLayout] = useState(null);
  const [isBusy, setBusy] = useState(false);
  const shape = JSON.stringify(nodes);
  useEffect(() => {
    if (isBusy || layout?.shape === shape) return;
    const worker = new Worker(new URL("layout-worker.js", import.meta.url), { type: "module" });
    function finish(result) {
      worker.terminate();
      setLayout({ ...result, shape });
      setBusy(false);
    }
    worker.onerror = () => finish({ failed: true });
    worker.onmessage = ({ data: { boxes, edges, ...size } }) =>
      finish({
        ...size,
        boxes: new Map(boxes.map((box, n) => [steps[n].id, box])),
        edges: edges.map(({ from, to, path }) => ({ ends: [steps[from].id, steps[to].id], path })),
      });
    setBusy(true);
    worker.postMessage(nodes);
  }, [shape, isBusy]);
  return layout;
}
