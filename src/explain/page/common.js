"use strict";
// Elements, units and tables.

// Everything in `data` is the user's text, so it only ever reaches the page as text nodes.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const passes = new Map(Object.entries(data.passes));

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}
const div = (className, ...children) => element("div", className, ...children);

function link(text, action) {
  const made = element("a", "", text);
  made.href = "#";
  made.onclick = (event) => {
    event.preventDefault();
    action();
  };
  return made;
}

function addOptions(select, values) {
  for (const value of values) byId(select).add(new Option(value, value));
}

function inUnits(value, units, step) {
  let unit = 0;
  for (; value >= step && unit + 1 < units.length; ++unit) value /= step;
  return `${Number(value.toPrecision(3))} ${units[unit]}`;
}
const time = (seconds) => inUnits(seconds * 1e6, ["µs", "ms", "s"], 1000);
const size = (bytes) => inUnits(bytes, ["B", "KB", "MB", "GB"], 1024);
const whole = (number) => number.toLocaleString("en");
const several = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share) => (share > 0 && share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`);
const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const sum = (entries, field) => entries.reduce((total, entry) => total + entry[field], 0);

// The entries that share a key, with the sum of a field, the greatest first.
function groupBy(entries, keyOf, field) {
  const groups = new Map();
  for (const entry of entries) {
    const key = keyOf(entry);
    if (!groups.has(key)) groups.set(key, { key, entries: [], total: 0 });
    groups.get(key).entries.push(entry);
    groups.get(key).total += entry[field];
  }
  return [...groups.values()].sort((a, b) => b.total - a.total);
}

function firstOf(texts, shown) {
  return texts.slice(0, shown).join(", ") + (texts.length > shown ? ` and ${texts.length - shown} more` : "");
}

// Places: a line of source in a module.

const NOWHERE = { module: "", brief: "", weights: [] };
const homeOf = (entry) => data.places[entry.home] ?? NOWHERE;
const familyOf = (path) => path.replace(/(?<=^|\.)\d+(?=\.|$)/g, "*");

const GROUPINGS = {
  "source line": (entry) => homeOf(entry).line,
  "module, layers together": (entry) => familyOf(homeOf(entry).module),
  module: (entry) => homeOf(entry).module,
  op: (entry) => entry.op,
};

// "layers.*.mlp.{up, down}, head": a star stands for the index of several layers.
function describeModules(paths) {
  const tally = (texts, keyOf) => groupBy(texts.map((text) => ({ text, count: 1 })), ({ text }) => keyOf(text), "count");
  const families = tally([...new Set(paths)].filter(Boolean), familyOf).map(({ key, entries }) => (entries[1] ? key : entries[0].text));
  return firstOf(tally(families, (path) => path.slice(0, path.lastIndexOf(".") + 1)).map(({ key, entries }) =>
    (entries[1] ? `${key}{${firstOf(entries.map(({ text }) => text.slice(key.length)), 4)}}` : entries[0].text)), 2);
}

function clipped(className, text) {
  return Object.assign(div(`clipped ${className}`, text), { title: text });
}

// A cell that names the entries' modules, and links to their chief line.
function whereCell(entries, field, fallback = "no source line", action = null) {
  const lines = groupBy(entries, GROUPINGS["source line"], field);
  const { line, brief } = homeOf(lines[0].entries[0]);
  const modules = describeModules(entries.flatMap((entry) => entry.places.map((place) => data.places[place])
    .filter((place) => place.line === homeOf(entry).line).map((place) => place.module)));
  if (line !== undefined) action ??= () => reveal("source", [line]);
  const text = brief || fallback;
  const others = lines.length > 1 ? ` and ${several(lines.length - 1, "more line")}` : "";
  const code = clipped("code", data.source[line]?.text.trim() ?? "");
  return [div("", action ? link(text, action) : text, element("span", "note", others)), code, clipped("note", modules)];
}

// One line for each of the first few.
function listCell(texts, shown) {
  const rest = texts.length > shown ? [div("note", `and ${texts.length - shown} more`)] : [];
  return [...texts.slice(0, shown).map((text) => clipped("code", text)), ...rest];
}

function amountCell(text, share) {
  const bar = div("bar");
  bar.style.width = `${Math.min(100, 100 * share)}%`;
  return [element("b", "", text), div("note", percent(share)), bar];
}

// Shows the first few items, and offers the rest.
function fillTable(id, items, shown, cellsOf, ifEmpty) {
  const table = byId(id);
  const rows = items.slice(0, shown).map((item) =>
    element("tr", "", ...cellsOf(item).map((cell) => element("td", "", ...[cell].flat()))));
  const more = () => fillTable(id, items, shown + 50, cellsOf, ifEmpty);
  const foot = items.length > shown ? link(`Show more: ${whole(items.length - shown)} left`, more) : "";
  table.replaceChildren(table.tHead, element("tbody", "", ...rows), element("caption", "", items.length ? foot : ifEmpty));
  table.tHead.hidden = items.length === 0;
}
