import { useEffect, useState } from "./preact.js";
import { link } from "./router.js";

export const LIVE = 1000;
export const IDLE = 5000;

// A seed of 64 bits doesn't fit in a number.
const keepDigits = (_, value, context) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source)
    ? context.source
    : value;

async function fetchText(url) {
  let response, text;
  try {
    response = await fetch(url);
    text = await response.text();
  } catch {
    throw { error: "The server doesn't answer", hint: "Is `stepwell ui` still running?" };
  }
  if (response.ok) return text;
  const isExplained = response.headers.get("content-type") === "application/json";
  throw isExplained
    ? JSON.parse(text)
    : { error: text, hint: "The terminal of `stepwell ui` says more." };
}

export const get = async (name, values) =>
  JSON.parse(await fetchText(link(`/api/${name}`, values)));

/** Calls `act` until it gives no delay. It rests while the tab is hidden. Returns how to stop. */
export function repeat(act) {
  let isStopped = false;
  let timer;
  async function turn() {
    const started = performance.now();
    const delay = await act(() => isStopped);
    if (!delay || isStopped) return;
    const whenSeen = () => (document.hidden ? (timer = setTimeout(whenSeen, 250)) : turn());
    timer = setTimeout(whenSeen, Math.max(delay, performance.now() - started));
  }
  turn();
  return () => {
    isStopped = true;
    clearTimeout(timer);
  };
}

/**
 * Returns `{data, fault}` of an API call. `again(data)` says after how long to ask again, and a
 * change of `version` asks at once. The last data stays until there is newer.
 */
export function useApi(name, values, again = () => 0, version = "") {
  const url = link(`/api/${name}`, values);
  const [state, setState] = useState({});
  useEffect(() => {
    let last, data;
    return repeat(async (isStopped) => {
      try {
        const text = await fetchText(url);
        if (text !== last && !isStopped())
          setState({ data: (data = JSON.parse(text, keepDigits)) });
        last = text;
        return data && again(data);
      } catch (fault) {
        last = null;
        if (!isStopped()) setState((earlier) => ({ data: earlier.data, fault }));
        return IDLE;
      }
    });
  }, [url, version]);
  return state;
}
