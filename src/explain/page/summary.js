// The summary: what was gained, what is left, and where the time goes.

const NOTICEABLE = 1.01;
const PHASES = new Map([
  ["graph as written", ["The forward, as you wrote it", "in the forward"]],
  ["post-grad graph", ["The forward, as PyTorch traced it", "from rewrites after tracing"]],
  ["forward and backward", ["The training step: forward and backward", "from rewrites after autograd"]],
]);
const NOUNS = { "Saved for the backward": "saved for the backward", "Peak memory": "memory at the peak" };
const BOUNDS = {
  arithmetic: "Mostly arithmetic: a narrower dtype, as under torch.autocast, or smaller layers.",
  memory: "Mostly reading and writing memory: a narrower dtype, or a compiler that fuses ops, such as Inductor.",
  overhead: "Mostly the overhead of small calls: a larger batch, or one tensor op in place of a loop.",
};
const final = data.phases.at(-1)?.after ?? { seconds: 0, bytes: 0 };
const peakOf = (profile) => profile.curve.reduce((a, b) => (b.bytes > a.bytes ? b : a), { call: -1, bytes: 0 });

function changeOf(before, after) {
  if (after === 0 && before > 0) return { text: "nothing", tone: "better" };
  if (before === 0 && after > 0) return { text: "more", tone: "worse" };
  if (before >= after * NOTICEABLE && before > 0) return { text: `${(before / after).toFixed(2)}× less`, tone: "better" };
  if (after >= before * NOTICEABLE && after > 0) return { text: `${(after / before).toFixed(2)}× more`, tone: "worse" };
  return { text: before === after ? "unchanged" : "about the same", tone: "" };
}

function measuresOf(phase) {
  const { before, after } = phase;
  const measures = [["Estimated time", before.seconds, after.seconds, time], ["Calls", before.calls, after.calls, whole]];
  if (before.bytes + after.bytes > 0) measures.push(["Saved for the backward", before.bytes, after.bytes, size]);
  if (data.memory && phase === data.phases.at(-1)) {
    measures.push(["Peak memory", peakOf(data.memory.before).bytes, peakOf(data.memory.after).bytes, size]);
  }
  return measures.map(([label, from, to, format]) => ({ label, figures: `${format(from)} → ${format(to)}`, ...changeOf(from, to) }));
}

function showGains() {
  const said = { better: [], worse: [] };
  for (const phase of data.phases) {
    const [title, scope] = PHASES.get(phase.name) ?? [phase.name, `in the ${phase.name}`];
    const measures = measuresOf(phase);
    const cards = measures.map(({ label, figures, text, tone }) =>
      div("card", element("span", "", label), element("b", "", figures), element("span", tone, text)));
    byId("phases").append(div("", element("h3", "", title), div("cards", ...cards)));
    for (const { label, text, tone } of measures) {
      const noun = { "Estimated time": data.phases.length > 1 ? `time ${scope}` : "time", ...NOUNS }[label];
      if (noun) said[tone]?.push(`${text} ${noun}`);
    }
  }
  const gains = said.better.length ? `${sentence(said.better.join(", "))}.` : "No gain in time or memory is expected.";
  byId("verdict").append(element("b", "", gains), said.worse.length ? ` The price: ${said.worse.join(", ")}.` : "");
  byId("warnings").append(...data.warnings.map((text) => element("p", "", text)));
}

function showRewrites() {
  const byPass = groupBy(data.rewrites.filter(isFound), (entry) => entry.pass, "count");
  const tidies = ({ key }) => Boolean(passes.get(key)?.tidies);
  byPass.sort((a, b) => tidies(a) - tidies(b));
  fillTable("rewrites", byPass, 3, ({ key, entries, total }) => {
    const chief = groupBy(entries, GROUPINGS["source line"], "count")[0].entries;
    const example = chief[0].message ? `: ${chief[0].message}` : "";
    return [element("b", "", whole(total)),
      [div("", passes.get(key)?.summary || key), div("note", link(key, () => search(key)), example)],
      whereCell(chief, "count")];
  }, "Nothing was rewritten here.");
}

// Each miss with the cases that the search finds, by their share of the time and bytes that are left.
function rankMisses() {
  return data.misses.flatMap((miss) => {
    const cases = miss.cases.filter((each) => isFound({ ...each, pass: miss.pass, code: miss.code, rule: miss.rule }));
    cases.sort((a, b) => b.bytes - a.bytes || b.seconds - a.seconds);
    const seconds = sum(cases, "seconds"), bytes = sum(cases, "bytes");
    const share = seconds / Math.max(final.seconds, 1e-9) + bytes / Math.max(final.bytes, 1);
    return cases.length ? [{ ...miss, cases, seconds, bytes, share }] : [];
  }).sort((a, b) => b.share - a.share);
}

const gainOf = ({ seconds, bytes }) => [seconds > 0 && time(seconds), bytes > 0 && size(bytes)].filter(Boolean).join(" and ");

const adviceOf = ({ advice }) => (advice ? div("advice", element("b", "", "What to do: "), advice) : "");

function showMisses(misses) {
  const pass = byId("miss-pass").value;
  misses = misses.filter((miss) => !pass || miss.pass === pass);
  const gainful = misses.filter((miss) => miss.share > 0);
  const seconds = sum(gainful, "seconds"), bytes = sum(gainful, "bytes");
  const totals = [seconds > 0 && `${time(seconds)} (${percent(seconds / final.seconds)} of the time)`,
    bytes > 0 && `${size(bytes)} of what is saved for the backward`].filter(Boolean);
  byId("left").textContent = gainful.length
    ? `${sentence(several(gainful.length, "blocked rewrite"))} would save up to ${totals.join(" and ")}.`
    : "Nothing here blocks a rewrite that is expected to pay.";
  byId("left").append(...describePeak());
  // Whoever names a pass or a layer, or wrote the pass, wants to know why nothing happened.
  const showsAll = byId("miss-all").checked || pass || terms.length > 0;
  fillTable("misses", misses.filter((miss) => showsAll || miss.share > 0 || miss.is_users), 4, (miss) => [
    miss.share > 0 ? amountCell(gainOf(miss), miss.share) : element("span", "note", "no known gain"),
    whereCell(miss.cases, "count", miss.node, () => reveal("input", miss.input)),
    [div("", sentence(miss.cases[0].message)),
      adviceOf(miss),
      div("note", `${miss.pass} [${miss.code}], ${several(sum(miss.cases, "count"), "time")}`)],
  ], "");
}

function describePeak() {
  const [chief] = groupBy(data.memory?.after.holdings.filter(isFound) ?? [], GROUPINGS["source line"], "bytes");
  const line = chief && homeOf(chief.entries[0]).brief;
  if (!line) return [];
  const more = Object.assign(element("a", "", "peak of memory"), { href: "#memory" });
  return [` Tensors from ${line} hold ${size(chief.total)} (${percent(chief.total / peakOf(data.memory.after).bytes)}) of the `, more, "."];
}

function showSwitches() {
  const off = [...passes].filter(([, pass]) => pass.is_off);
  if (off.length === 0) return;
  const items = off.map(([name, pass]) =>
    element("li", "", element("code", "", name), `: ${pass.summary}${pass.is_lossy ? " (changes the numbers)" : ""}`));
  byId("switches").append(element("details", "",
    element("summary", "", `${several(off.length, "option")} that could gain more did not run`), element("ul", "", ...items)));
}

// For a row of a table of costs: the best of the misses at its places, unless that gains only a sliver.
function remedyCell(entries, misses, field) {
  const places = new Set(entries.map((entry) => entry.home).filter((home) => home !== null));
  const isHere = (each) => each.places.some((place) => places.has(place));
  const here = misses.map((miss) => ({ miss, gain: sum(miss.cases.filter(isHere), field) }));
  const best = here.reduce((a, b) => (b.gain > a.gain ? b : a), { gain: 0 });
  if (best.gain <= sum(entries, field) / 20) return null;
  const message = best.miss.cases.find(isHere).message;
  return [div("", element("b", "", `${gainOf({ [field]: best.gain })} to gain. `), sentence(message)), adviceOf(best.miss)];
}

function showCosts(misses) {
  const graph = byId("cost-graph").value;
  const costs = data.costs.filter((entry) => (!graph || entry.graph === graph) && isFound(entry));
  fillTable("costs", groupBy(costs, GROUPINGS[byId("cost-key").value], "seconds"), 8, ({ entries, total }) => {
    const ops = groupBy(entries, (entry) => entry.op, "seconds").map((op) => `${whole(sum(op.entries, "count"))} × ${op.key}`);
    const bound = groupBy(entries, (entry) => entry.bound, "seconds")[0].key;
    return [amountCell(time(total), total / final.seconds), whereCell(entries, "seconds"), listCell(ops, 2),
      remedyCell(entries, misses, "seconds") ?? div("note", BOUNDS[bound])];
  }, "No call matches.");
}

const summaryView = {
  build() {
    showGains();
    showSwitches();
    addOptions("miss-pass", new Set(data.misses.map((miss) => miss.pass).sort()));
    addOptions("cost-key", Object.keys(GROUPINGS));
    addOptions("cost-graph", new Set(data.costs.map((entry) => entry.graph)));
    byId("cost-graph").parentNode.hidden = byId("cost-graph").length <= 2;
    byId("time").hidden = data.costs.length === 0;
  },
  refresh() {
    const misses = rankMisses();
    byId("overview").hidden = terms.length > 0; // Its figures are the whole model's.
    showRewrites();
    showMisses(misses);
    showCosts(misses);
    byId("siblings").hidden = !/sibling/i.test(byId("rewrites").textContent + byId("misses").textContent);
  },
};
