// Each view is built when it is first shown, and refreshed when the search or a filter changes.

const VIEWS = { summary: summaryView, memory: memoryView, trace: traceView, dataflow: dataflowView };
const built = new Set();
let shownView = null;

function currentView() {
  const wanted = location.hash.slice(1);
  return Object.hasOwn(VIEWS, wanted) ? wanted : "summary";
}

function showView() {
  shownView = currentView();
  for (const view of Object.keys(VIEWS)) {
    byId(`${view}-view`).hidden = view !== shownView;
    const tab = document.querySelector(`nav a[href="#${view}"]`);
    view === shownView ? tab.setAttribute("aria-current", "page") : tab.removeAttribute("aria-current");
  }
  byId("story").hidden = !VIEWS[shownView].mark;
  byId("node-filters").hidden = shownView !== "trace";
  if (!built.has(shownView)) VIEWS[shownView].build();
  built.add(shownView);
  VIEWS[shownView].refresh();
}

byId("title").textContent = `${data.title} · target ${data.target}`;
addEventListener("hashchange", () => currentView() !== shownView && showView());
addEventListener("resize", () => shownView === "trace" && showView());
addEventListener("input", () => {
  clearSelection();
  readSearch();
  showView();
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === byId("search")) return;
  event.preventDefault();
  byId("search").select();
});
readSearch(); // A browser keeps the box's text over a reload.
showView();
