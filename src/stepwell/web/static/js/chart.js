import { rounded } from "./format.js";
import { html, useState } from "./preact.js";

const [WIDTH, HEIGHT] = [440, 190];
const [RIGHT, TOP, BOTTOM] = [WIDTH - 14, 10, HEIGHT - 24];
const CHARACTER = 6.8;

export const colourOf = (index) => `var(--series-${index % 8})`;

/** Picks round values between two ends. */
export function ticks(low, high, most) {
  const rough = (high - low) / most;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10, 20].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, n) => (first + n) * step);
}

function axis(values, from, to, margin) {
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const pad = most > least ? (most - least) * margin : Math.abs(most) / 10 || 1;
  const [low, high] = [least - pad, most + pad];
  const marks = ticks(low, high, 5);
  return {
    ticks: marks,
    texts: tickTexts(marks),
    place: (value) => from + ((value - low) / (high - low)) * (to - from),
  };
}

/** Writes the ticks with as many digits as it takes to tell them apart. */
function tickTexts(values) {
  const reach = Math.max(...values.map(Math.abs)) / (values[1] - values[0]) || 1;
  const digits = Math.min(Math.max(Math.floor(Math.log10(reach)) + 2, 4), 15);
  const compact = { notation: "compact", maximumSignificantDigits: digits };
  return values.map((value) =>
    Math.abs(value) >= 1e4 ? value.toLocaleString("en", compact) : rounded(value, digits),
  );
}

/** `lines` holds `{points, colour}`. With `dots`, the points aren't joined. */
export function Chart({ title, lines, unit = "step", dots = false }) {
  const [pointer, setPointer] = useState(null);
  const all = lines.flatMap((line) => line.points);
  const y = axis(
    all.map((point) => point[1]),
    BOTTOM,
    TOP,
    0.06,
  );
  const left = Math.max(48, ...y.texts.map((text) => 10 + CHARACTER * text.length));
  const x = axis(
    all.map((point) => point[0]),
    left,
    RIGHT,
    0,
  );
  const isWhole = all.every((point) => Number.isInteger(point[0]));
  const distance = (point) => Math.abs(x.place(point[0]) - pointer);
  const marks = lines.map(({ points }) =>
    pointer == null ? points.at(-1) : points.reduce((a, b) => (distance(b) < distance(a) ? b : a)),
  );
  const path = (points) =>
    points.map(([a, b], n) => `${n && !dots ? "L" : "M"}${x.place(a)} ${y.place(b)}h0`).join("");
  const follow = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    setPointer(((event.clientX - box.left) / box.width) * WIDTH);
  };
  return html`<figure class="chart">
    <figcaption>
      <strong>${title}</strong>
      <small>${unit} ${[...new Set(marks.map((mark) => rounded(mark[0])))].join(", ")}</small>
      ${marks.map((mark, n) => html`<span style=${{ color: lines[n].colour }}>${rounded(mark[1])}</span>`)}
    </figcaption>
    <svg viewBox="0 0 ${WIDTH} ${HEIGHT}" role="img" aria-label="${title} by ${unit}"
      onPointerMove=${follow} onPointerLeave=${() => setPointer(null)}>
      ${y.ticks.map(
        (value, n) => html`<path class="rule" d="M${left} ${y.place(value)}H${RIGHT}" />
          <text x=${left - 8} y=${y.place(value) + 4} text-anchor="end">${y.texts[n]}</text>`,
      )}
      ${x.ticks.map(
        (value, n) =>
          (Number.isInteger(value) || !isWhole) &&
          html`<text x=${x.place(value)} y=${HEIGHT - 6} text-anchor="middle">${x.texts[n]}</text>`,
      )}
      ${lines.map(
        ({ points, colour }, n) => html`<g style=${{ color: colour }}>
          <path class=${dots ? "line dots" : "line"} d=${path(points)} />
          <circle cx=${x.place(marks[n][0])} cy=${y.place(marks[n][1])} r="3.5" />
        </g>`,
      )}
    </svg>
  </figure>`;
}
