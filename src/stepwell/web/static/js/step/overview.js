import { bytes, capital, count, countsLine, duration } from "../format.js";
import { Diff, Failure, Notice, Pairs, Section, Shares } from "../parts.js";
import { html } from "../preact.js";
import { runLink } from "../router.js";
import { itemsLine } from "../run/steps.js";
import { MetricValues } from "./metrics.js";

const STATES = {
  waiting: "It hasn't started yet.",
  blocked: "It didn't run, because a step that it needs failed.",
  cancelled: "The run ended before this step did.",
};

function Outcome({ step, node }) {
  if (step.status === "reused") {
    const origin = step.reused_from
      ? html`run <a href=${runLink(step.reused_from, { step: step.id })}><code>${step.reused_from}</code></a>`
      : "earlier runs";
    return html`<${Notice} tone="reused">
      Reused from ${origin}, as nothing that it read has changed. That saved ${duration(node.saved)}.
    <//>`;
  }
  const cause = node.started ? "it raised Skip" : "a step that it needs was skipped";
  const text =
    step.status === "skipped" ? `Skipped: ${step.skip_reason ?? cause}` : STATES[step.status];
  return text ? html`<${Notice} tone=${step.status}>${text}<//>` : null;
}

function FailedItems({ step: { failed_items: items, items: counts } }) {
  const note =
    items.length < counts.failed ? `the first ${items.length} of ${count(counts.failed)}` : "";
  return html`<${Section} title="Failed items" note=${note}>
    <div class="list">
      ${items.map(
        ({ index, item, error }) => html`<details key=${index}>
          <summary>
            <span class="quiet">#${index}</span><code>${item}</code>
            <span class="is-failed">${error.message}</span>
          </summary>
          <${Failure} error=${error} />
        </details>`,
      )}
    </div>
  <//>`;
}

const usage = ({ cpu_seconds: seconds = 0, peak_bytes: peak }) =>
  peak ? { "CPU time": duration(seconds), "Peak memory": bytes(peak) } : {};

export const Overview = ({ step, node }) =>
  html`<${Outcome} step=${step} node=${node} />
    ${step.error && html`<${Failure} error=${step.error} />`}
    ${
      step.reasons.length > 0 &&
      html`<${Section} title=${step.status === "running" ? "Why it runs" : "Why it ran"}>
      <ul class="reasons">
        ${step.reasons.map(
          (reason) =>
            html`<li>${capital(reason.message)}${reason.diff && html`<${Diff} text=${reason.diff} />`}</li>`,
        )}
      </ul>
    <//>`
    }
    ${step.notes?.map((note) => html`<${Notice}>${note}<//>`)}
    ${
      node.items &&
      html`<${Section} title="Items" note=${itemsLine(node)}>
      <${Shares} counts=${node.items} total=${node.total} />
      <p class="quiet">${countsLine(node.items)}</p>
    <//>`
    }
    ${step.failed_items && html`<${FailedItems} step=${step} />`}
    <${MetricValues} step=${step} />
    <${Pairs} title=${step.status === "reused" ? "Usage when it ran" : "Usage"} values=${usage(step)} />
    ${step.value != null && html`<${Section} title="Value"><pre class="code" tabindex="0">${step.value}</pre><//>`}`;
