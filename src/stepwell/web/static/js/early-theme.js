// This is no module, so that it runs before the first paint.
try {
  document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
} catch {
  // Storage is blocked, and the system's theme applies.
}
