"use strict";
// Everything in `data` is the user's text, so it only ever reaches the page as text nodes.
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

// The summary.

function inUnits(value, units, step) {
  let unit = 0;
  for (; value >= step && unit + 1 < units.length; ++unit) value /= step;
  return `${Number(value.toPrecision(3))} ${units[unit]}`;
}
const time = (seconds) => inUnits(seconds * 1e6, ["µs", "ms", "s"], 1000);
const size = (bytes) => inUnits(bytes, ["B", "KB", "MB", "GB"], 1024);

function card(label, before, after, format) {
  const ratio = before / after;
  let change = "unchanged";
  if (after === 0 && before > 0) change = "none left";
  else if (ratio > 1) change = `${ratio.toFixed(2)}× less`;
  else if (ratio < 1) change = before > 0 ? `${(1 / ratio).toFixed(2)}× more` : "more";
  return element("div", "card", element("span", "", label),
    element("b", "", `${format(before)} → ${format(after)}`),
    element("span", after < before ? "better" : "", change));
}

function addRow(table, ...cells) {
  const row = element("tr", "", ...cells.map((cell) => element("td", "", ...[cell].flat())));
  byId(table).tBodies[0].append(row);
  return row;
}

function showSummary() {
  byId("title").textContent = `${data.title} · target ${data.target}`;
  byId("warnings").append(...data.warnings.map((text) => element("p", "", text)));
  for (const { name, before, after } of data.phases) {
    const cards = element("div", "cards", card("Calls", before.calls, after.calls, String),
      card("Estimated time", before.seconds, after.seconds, time));
    if (before.bytes + after.bytes > 0 || data.phases.length === 1) {
      cards.append(card("Saved for the backward", before.bytes, after.bytes, size));
    }
    byId("phases").append(element("div", "", element("h2", "", `The ${name}`), cards));
  }
  for (const miss of data.misses) {
    const link = element("a", "", miss.where);
    link.href = "#trace";
    const gain = miss.bytes > 0 ? size(miss.bytes) : miss.seconds > 0 ? time(miss.seconds) : "none";
    const row = addRow("misses", gain, link, [miss.pass, element("div", "code", miss.code)], miss.count,
      [miss.message, element("div", "advice", miss.advice)]);
    row.onclick = () => {
      location.hash = "trace";
      showView();
      choose("input", miss.input);
    };
  }
  byId("misses").hidden = data.misses.length === 0;
  byId("no-misses").hidden = data.misses.length > 0;
  for (const pass of data.passes) addRow("passes", pass.applied, pass.name, pass.summary);
}

// The three panes, and the pictures.

const ROWS_PER_BLOCK = 100;
const ROW_PIXELS = 18;
const ROW_LENGTH = 300;
const STORIES_SHOWN = 5;
const rows = { source: [], input: [], output: [] };
const boxes = { input: [], output: [] };

function fillPane(pane, entries, headingOf, decorate) {
  const lines = [];
  entries.forEach((entry, index) => {
    const heading = headingOf(entry);
    const isFirst = index === 0 || heading !== headingOf(entries[index - 1]);
    if (isFirst && heading !== "graph") lines.push(element("div", "heading", heading));
    const row = element("div", "row", entry.text.slice(0, ROW_LENGTH));
    row.title = row.textContent;
    decorate(row, entry, index);
    row.onclick = () => choose(pane, [index]);
    rows[pane].push(row);
    lines.push(row);
  });
  for (let first = 0; first < lines.length; first += ROWS_PER_BLOCK) {
    const block = element("div", "block", ...lines.slice(first, first + ROWS_PER_BLOCK));
    block.style.height = `${block.childElementCount * ROW_PIXELS}px`;
    byId(pane).append(block);
  }
  byId(pane).onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    const next = rows[pane].findIndex((row) => row.classList.contains("chosen")) + step;
    if (!rows[pane][next]) return;
    event.preventDefault();
    choose(pane, [next]);
  };
}

function indicesWhere(side, test) {
  return data[side].nodes.flatMap((node, index) => (test(node) ? [index] : []));
}

function showPanes() {
  const usedLines = new Set([...data.input.nodes, ...data.output.nodes].flatMap((node) => node.lines));
  fillPane("source", data.source, (line) => line.file, (row, line, index) => {
    row.dataset.number = line.number;
    row.classList.toggle("passive", !usedLines.has(index));
    row.classList.toggle("gap", data.source[index - 1]?.number < line.number - 1);
  });
  if (data.source.length === 0) byId("source").append(element("p", "", "The graph records no source lines."));
  for (const side of ["input", "output"]) {
    fillPane(side, data[side].nodes, (node) => node.graph, (row, node) => {
      row.dataset.name = node.name;
      row.dataset.type = node.type;
      row.classList.toggle("passive", Boolean(node.passive));
      row.classList.toggle("removed", side === "input" && node.links.length === 0);
    });
  }
}

function showPicture(side) {
  const frame = byId(`${side}-picture`);
  if (!data[side].svg) {
    frame.append(element("p", "", "Install Graphviz, and write the report again to see this picture."));
    return;
  }
  const svg = new DOMParser().parseFromString(data[side].svg, "image/svg+xml").documentElement;
  frame.append(svg);
  const width = svg.viewBox.baseVal.width; // It shrinks to fit, while its text stays legible.
  svg.style.width = `clamp(${0.6 * width}pt, 100%, ${width}pt)`;
  for (const tooltip of frame.querySelectorAll("title")) tooltip.remove();
  for (const shape of frame.querySelectorAll(".node")) {
    const box = Number(shape.id.slice("box".length));
    shape.removeAttribute("id"); // Both pictures count from zero.
    boxes[side][box] = shape;
    shape.onclick = () => choose(side, indicesWhere(side, (node) => node.box === box));
  }
}

// Selection.

let selection = { pane: null, source: [], input: [], output: [] };

function gather(side, indices, field) {
  return [...new Set(indices.flatMap((index) => data[side].nodes[index][field]))].sort((a, b) => a - b);
}

function choose(pane, indices) {
  selection = { pane, [pane]: indices };
  if (pane === "source") {
    for (const side of ["input", "output"]) {
      selection[side] = indicesWhere(side, (node) => node.lines.includes(indices[0]));
    }
  } else {
    selection[pane === "input" ? "output" : "input"] = gather(pane, indices, "links");
    selection.source = gather(pane, indices, "lines");
  }
  highlight();
  tellStories(pane === "source" ? "input" : pane);
}

function tellStories(side) {
  const nodes = selection[side].map((index) => data[side].nodes[index]);
  nodes.sort((a, b) => Boolean(a.passive) - Boolean(b.passive));
  const stories = nodes.slice(0, STORIES_SHOWN).map((node) => node.story.map((i) => data.sentences[i]).join("\n"));
  if (nodes.length > STORIES_SHOWN) stories.push(`and ${nodes.length - STORIES_SHOWN} more nodes`);
  byId("story").textContent = stories.join("\n\n") || "No node of the input comes from here.";
  byId("story").scrollTop = 0;
}

function highlight() {
  for (const marked of document.querySelectorAll(".chosen, .linked")) marked.classList.remove("chosen", "linked");
  for (const pane of Object.keys(rows)) {
    const isChosen = pane === selection.pane;
    const shapes = (index) => [rows[pane][index], boxes[pane]?.[data[pane].nodes[index].box]];
    for (const shape of selection[pane].flatMap(shapes)) shape?.classList.add(isChosen ? "chosen" : "linked");
    const first = selection[pane].find((index) => !data[pane].nodes?.[index].passive) ?? selection[pane][0];
    if (first === undefined) continue;
    for (const shape of shapes(first)) {
      shape?.scrollIntoView({ block: isChosen ? "nearest" : "center", inline: "nearest" });
    }
  }
}

// Each view is built when it is first shown.

const builders = {
  summary: showSummary,
  trace: showPanes,
  dataflow: () => ["input", "output"].forEach(showPicture),
};
const built = new Set();

function showView() {
  const wanted = location.hash.slice(1);
  const current = Object.hasOwn(builders, wanted) ? wanted : "summary";
  for (const view of Object.keys(builders)) {
    byId(`${view}-view`).hidden = view !== current;
    const link = document.querySelector(`nav a[href="#${view}"]`);
    view === current ? link.setAttribute("aria-current", "page") : link.removeAttribute("aria-current");
  }
  byId("story").hidden = current === "summary";
  for (const view of ["summary", current]) {
    if (!built.has(view)) builders[view]();
    built.add(view);
  }
  highlight();
}

addEventListener("hashchange", showView);
showView();
