// Applies the chosen theme before the first paint, so that the other theme never flashes up.
function applyTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  document.documentElement.dataset.theme = localStorage.theme ?? system;
  dispatchEvent(new Event("theme"));
}
applyTheme();
matchMedia("(prefers-color-scheme: dark)").onchange = applyTheme;
