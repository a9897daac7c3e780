// The source beside both graphs, and their pictures. All three share one selection.

const ROW_PIXELS = 18;
// Of a long list, the document holds only the rows in view and some on either side.
const SHORT_LIST = 1000;
const SPARE_ROWS = 150;
const ROW_LENGTH = 300;
const STORIES_SHOWN = 5;
const SIDES = ["input", "output"];
const NODE_KINDS = {
  "all nodes": () => true,
  calls: (node) => !node.passive,
  "rewritten nodes": (node) => node.rewritten,
  "nodes with a blocked rewrite": (node) => node.declined,
  "removed nodes": (node) => node.removed,
  "ops that graphopt does not know": (node) => node.unknown,
};

let graphs = null;
let panes = null;
let selection = { pane: null, source: new Set(), input: new Set(), output: new Set() };
let activeLines = new Set(); // Those of the nodes that are shown.
const boxes = { input: [], output: [] };

const linesOf = (node) => node.places.map((place) => data.places[place].line).filter((line) => line !== undefined);
const markOf = (pane) => (pane === selection.pane ? "chosen" : "linked");

function indicesWhere(entries, test) {
  const indices = [];
  entries.forEach((entry, index) => test(entry, index) && indices.push(index));
  return indices;
}

class Pane {
  constructor(name, entries, headingOf, decorate) {
    Object.assign(this, { name, entries, headingOf, decorate, frame: byId(name), rows: [], first: 0, end: 0 });
    this.frame.onscroll = () => {
      const [top, bottom] = this.inView();
      if (top < this.first || bottom > this.end) this.draw();
    };
    this.frame.onkeydown = (event) => {
      const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      const indices = this.rows.filter(Number.isInteger);
      const next = indices[indices.findIndex((index) => selection[name].has(index)) + step];
      if (next === undefined) return;
      event.preventDefault();
      choose(name, [next]);
    };
  }

  // A row is the index of an entry, or a heading.
  list(indices) {
    this.rows = [];
    let heading = "graph";
    for (const index of indices) {
      const own = this.headingOf(this.entries[index]);
      if (own !== heading) this.rows.push(heading = own);
      this.rows.push(index);
    }
    this.frame.replaceChildren(div("window"));
    this.frame.firstChild.style.height = `${this.rows.length * ROW_PIXELS}px`;
  }

  inView() {
    const { scrollTop, clientHeight } = this.frame;
    return [Math.floor(scrollTop / ROW_PIXELS), Math.min(this.rows.length, Math.ceil((scrollTop + clientHeight) / ROW_PIXELS))];
  }

  draw() {
    const [top, bottom] = this.inView();
    const spare = this.rows.length <= SHORT_LIST ? SHORT_LIST : SPARE_ROWS;
    [this.first, this.end] = [Math.max(0, top - spare), bottom + spare];
    const rows = this.rows.slice(this.first, this.end).map((index) => {
      if (!Number.isInteger(index)) return Object.assign(div("heading", element("bdi", "", index)), { title: index });
      const row = div("row", this.entries[index].text.slice(0, ROW_LENGTH));
      row.title = row.textContent;
      row.classList.toggle(markOf(this.name), selection[this.name].has(index));
      row.onclick = () => choose(this.name, [index]);
      this.decorate(row, this.entries[index], index);
      return row;
    });
    this.frame.firstChild.style.paddingTop = `${this.first * ROW_PIXELS}px`;
    this.frame.firstChild.replaceChildren(...rows);
  }

  drawAround(index) {
    const position = this.rows.indexOf(index), [top, bottom] = this.inView();
    if (position >= 0 && (position <= top || position >= bottom - 1)) {
      this.frame.scrollTop = position * ROW_PIXELS - this.frame.clientHeight / 2;
    }
    this.draw();
  }
}

function loadGraphs() {
  if (graphs) return;
  graphs = JSON.parse(byId("graphs").textContent);
  for (const node of graphs.input.nodes) node.removed = node.links.length === 0;
}

// What is selected stays in its list, whatever the filters say.
function listNodes(side) {
  const isKind = NODE_KINDS[byId("node-kind").value], graph = side === "output" && byId("node-graph").value;
  const { nodes } = graphs[side];
  const indices = indicesWhere(nodes, (node, index) =>
    selection[side].has(index) || (isKind(node) && (!graph || node.graph === graph) && isFound(node)));
  panes[side].list(indices);
  const shown = indices.length < nodes.length ? `${whole(indices.length)} of ` : "";
  byId(`${side}-count`).textContent = shown + several(nodes.length, "node");
  return indices;
}

function firstSelected(pane) {
  const indices = [...selection[pane]].sort((a, b) => a - b);
  return indices.find((index) => !graphs[pane]?.nodes[index].passive) ?? indices[0];
}

const traceView = {
  build() {
    loadGraphs();
    addOptions("node-kind", Object.keys(NODE_KINDS));
    addOptions("node-graph", new Set(graphs.output.nodes.map((node) => node.graph)));
    byId("node-graph").parentNode.hidden = byId("node-graph").length <= 2;
    panes = {
      source: new Pane("source", data.source, (line) => line.file, (row, line, index) => {
        row.dataset.number = line.number;
        row.classList.toggle("passive", !activeLines.has(index));
        row.classList.toggle("gap", data.source[index - 1]?.number < line.number - 1);
      }),
    };
    panes.source.list(data.source.keys());
    if (data.source.length === 0) byId("source").append(element("p", "", "The graph records no source lines."));
    for (const side of SIDES) {
      panes[side] = new Pane(side, graphs[side].nodes, (node) => node.graph, (row, node) => {
        row.dataset.name = node.name;
        row.dataset.type = node.type;
        row.classList.toggle("passive", Boolean(node.passive));
        row.classList.toggle("removed", Boolean(node.removed));
      });
    }
  },
  refresh() {
    activeLines = new Set();
    for (const side of SIDES) {
      for (const index of listNodes(side)) linesOf(graphs[side].nodes[index]).forEach((line) => activeLines.add(line));
      panes[side].drawAround(firstSelected(side));
    }
    panes.source.drawAround(firstSelected("source") ?? (terms.length ? [...activeLines][0] : undefined));
  },
  mark() {
    for (const [name, pane] of Object.entries(panes)) {
      if (name !== "source" && name !== selection.pane) listNodes(name);
      pane.drawAround(firstSelected(name));
    }
  },
};

function showPicture(side) {
  const frame = byId(`${side}-picture`);
  if (!graphs[side].svg) {
    frame.append(element("p", "", "Install Graphviz, and write the report again to see this picture."));
    return;
  }
  const svg = new DOMParser().parseFromString(graphs[side].svg, "image/svg+xml").documentElement;
  frame.append(svg);
  const width = svg.viewBox.baseVal.width; // It shrinks to fit, while its text stays legible.
  svg.style.width = `clamp(${0.6 * width}pt, 100%, ${width}pt)`;
  for (const tooltip of frame.querySelectorAll("title")) tooltip.remove();
  for (const shape of frame.querySelectorAll(".node")) {
    const box = Number(shape.id.slice("box".length));
    shape.removeAttribute("id"); // Both pictures count from zero.
    boxes[side][box] = shape;
    shape.onclick = () => choose(side, indicesWhere(graphs[side].nodes, (node) => node.box === box));
  }
}

const dataflowView = {
  build() {
    loadGraphs();
    SIDES.forEach(showPicture);
  },
  refresh() {
    for (const side of SIDES) {
      const found = new Set(graphs[side].nodes.filter(isFound).map((node) => node.box));
      boxes[side].forEach((shape, box) => shape.classList.toggle("faded", !found.has(box)));
      if (terms.length) boxes[side][[...found][0]]?.scrollIntoView({ block: "center", inline: "center" });
    }
    this.mark();
  },
  mark() {
    for (const side of SIDES) {
      const shapeOf = (index) => boxes[side][graphs[side].nodes[index]?.box];
      boxes[side].forEach((shape) => shape.classList.remove("chosen", "linked"));
      for (const shape of new Set([...selection[side]].map(shapeOf))) shape?.classList.add(markOf(side));
      shapeOf(firstSelected(side))?.scrollIntoView({ block: side === selection.pane ? "nearest" : "center", inline: "nearest" });
    }
  },
};

function select(pane, indices) {
  selection = { pane, [pane]: new Set(indices) };
  if (pane === "source") {
    for (const side of SIDES) {
      const isOnLine = (node) => linesOf(node).includes(indices[0]);
      const onLine = indicesWhere(graphs[side].nodes, isOnLine);
      const found = onLine.filter((index) => isFound(graphs[side].nodes[index]));
      selection[side] = new Set(found.length ? found : onLine);
    }
  } else {
    const nodes = indices.map((index) => graphs[pane].nodes[index]);
    selection[pane === "input" ? "output" : "input"] = new Set(nodes.flatMap((node) => node.links));
    selection.source = new Set(nodes.flatMap(linesOf));
  }
  tellStories(pane === "source" ? "input" : pane);
}

function clearSelection() {
  selection = { pane: null, source: new Set(), input: new Set(), output: new Set() };
}

function tellStories(side) {
  const nodes = [...selection[side]].map((index) => graphs[side].nodes[index]);
  nodes.sort((a, b) => Boolean(a.passive) - Boolean(b.passive));
  const stories = nodes.slice(0, STORIES_SHOWN).map((node) => node.story.map((i) => graphs.sentences[i]).join("\n"));
  if (nodes.length > STORIES_SHOWN) stories.push(`and ${nodes.length - STORIES_SHOWN} more nodes`);
  byId("story").textContent = stories.join("\n\n") || "No node of the input comes from here.";
  byId("story").scrollTop = 0;
}

function choose(pane, indices) {
  select(pane, indices);
  VIEWS[currentView()].mark();
}

// From a table to the graphs.
function reveal(pane, indices) {
  loadGraphs();
  const found = indices.filter((index) => pane === "source" || isFound(graphs[pane].nodes[index]));
  select(pane, found.length ? found : indices);
  location.hash = "trace";
  showView();
}
