import { useLayoutEffect } from "./preact.js";

const TYPING = "input:not([type=checkbox]), select, dialog";

/** Handles single keys, for as long as the component is shown and nobody is typing. */
export function useKeys(actions) {
  useLayoutEffect(() => {
    function press(event) {
      const isModified = event.ctrlKey || event.metaKey || event.altKey;
      if (isModified || event.target.closest?.(TYPING) || !Object.hasOwn(actions, event.key))
        return;
      event.preventDefault();
      actions[event.key]();
    }
    addEventListener("keydown", press);
    return () => removeEventListener("keydown", press);
  });
}

/** Focuses the next or previous element that matches, and returns it. */
export function moveFocus(selector, by, from = document.activeElement) {
  const all = [...document.querySelectorAll(selector)];
  const index = all.indexOf(from);
  const next = all[index < 0 ? 0 : index + by];
  next?.focus();
  return next;
}
