import { countsLine, duration, target } from "../format.js";
import { Icon } from "../icons.js";
import { useKeys } from "../keys.js";
import { Empty, IconButton, Loaded, Shares } from "../parts.js";
import { html, useLayoutEffect, useRef, useState } from "../preact.js";
import { useLayout } from "./layout.js";
import { itemsLine, secondsOf, stepLink } from "./steps.js";

const LEAST_READABLE = 0.7;
const PADDING = 88; // `.graph` has this much, and its buttons lie there.

function Node({ step, box, isChosen, end }) {
  const place = {
    left: box.x - box.width / 2,
    top: box.y - box.height / 2,
    width: box.width,
    height: box.height,
  };
  const seconds = step.status === "reused" ? 0 : secondsOf(step, end);
  return html`<a class="node is-${step.status} ${step.items ? "map" : ""}" style=${place} href=${stepLink(step.id)}
    data-step=${step.id} aria-current=${isChosen ? "true" : null} draggable=${false}>
    <span class="node-line">
      <${Icon} name=${step.status} /><strong title=${step.id}>${step.id}</strong>
      <span class="tag" title="Compute target">${target(step.target)}</span>
    </span>
    <span class="node-line details">
      <b>${step.status}</b>
      <span>${step.status === "reused" ? `saved ${duration(step.saved)}` : seconds > 0 && duration(seconds)}</span>
      ${step.items && html`<span class="far">${itemsLine(step)}</span>`}
    </span>
    ${
      step.items &&
      html`<${Shares} counts=${step.items} total=${step.total} />
      <span class="node-line details"><span>${countsLine(step.items)}</span></span>`
    }
  </a>`;
}

function drag(event) {
  if (event.target.closest("a") || event.buttons !== 1 || event.pointerType !== "mouse") return;
  event.currentTarget.scrollBy(-event.movementX, -event.movementY);
}

function Canvas({ layout, steps, chosen, end }) {
  const view = useRef();
  const centre = useRef(null); // This point stays in the middle while zooming.
  const [scale, setScale] = useState(1);
  const fitting = () =>
    Math.min(
      1,
      view.current.clientWidth / layout.width,
      (view.current.clientHeight - PADDING) / layout.height,
    );
  function zoom(wanted) {
    const { scrollLeft, scrollTop, clientWidth, clientHeight } = view.current;
    centre.current = [
      (scrollLeft + clientWidth / 2) / scale,
      (scrollTop + clientHeight / 2) / scale,
    ];
    setScale(Math.min(2, Math.max(wanted, Math.min(fitting(), 0.25))));
  }
  const actions = {
    "+": () => zoom(scale * 1.25),
    "-": () => zoom(scale / 1.25),
    0: () => zoom(fitting()),
  };
  useKeys(actions);
  function pinch(event) {
    if (!event.ctrlKey) return;
    event.preventDefault();
    zoom(scale * Math.exp(-event.deltaY / 300));
  }
  useLayoutEffect(() => {
    const first = layout.boxes.get(chosen) ?? layout.boxes.get(steps[0].id);
    centre.current = [first.x, first.y];
    setScale(Math.max(fitting(), LEAST_READABLE));
  }, []);
  useLayoutEffect(() => {
    const [x, y] = centre.current;
    view.current.scrollTo(
      x * scale - view.current.clientWidth / 2,
      y * scale - view.current.clientHeight / 2,
    );
  }, [scale]);

  const { width, height } = layout;
  return html`<div class="graph" ref=${view} onPointerMove=${drag} onWheel=${pinch}>
      <div class="graph-size" style=${{ width: width * scale, height: height * scale }}>
        <div class="graph-sheet" style=${{ width, height, transform: `scale(${scale})` }}>
          <svg width=${width} height=${height} aria-hidden="true">
            <marker id="arrow" viewBox="0 0 8 8" refX="7.5" refY="4" markerWidth="8" markerHeight="8"
              markerUnits="userSpaceOnUse" orient="auto"><path d="M1 .5L8 4L1 7.5Z" /></marker>
            ${layout.edges.map(
              ({ ends, path }) =>
                html`<path class="edge ${ends.includes(chosen) ? "is-chosen" : ""}" d=${path} />`,
            )}
          </svg>
          ${steps
            .filter((step) => layout.boxes.has(step.id))
            .map(
              (step) =>
                html`<${Node} key=${step.id} step=${step} box=${layout.boxes.get(step.id)}
                  isChosen=${step.id === chosen} end=${end} />`,
            )}
        </div>
      </div>
    </div>
    <div class="zoom">
      <${IconButton} icon="plus" label="Zoom in" onClick=${actions["+"]} />
      <${IconButton} icon="minus" label="Zoom out" onClick=${actions["-"]} />
      <${IconButton} icon="fit" label="Fit the whole graph" onClick=${actions[0]} />
    </div>`;
}

export function Graph(props) {
  const layout = useLayout(props.steps);
  if (layout?.failed) {
    return html`<${Empty} title="This graph is too large to draw"><p>The timeline lists all its steps.</p><//>`;
  }
  return html`<${Loaded} call=${{ data: layout }}>${() => html`<${Canvas} layout=${layout} ...${props} />`}<//>`;
}
