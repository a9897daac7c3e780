// The plot of live memory, and what is live at its peak.

const PLOT = { left: 70, right: 1190, top: 30, bottom: 265 };
const ROLES = {
  saved: "saved for the backward",
  gradient: "of gradients",
  temporary: "of temporaries",
  result: "returned by the model",
};

function draw(tag, attributes, text = "") {
  const shape = document.createElementNS(byId("plot").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
  shape.textContent = text;
  return byId("plot").appendChild(shape);
}

// The two curves have different numbers of calls, so each is stretched to meet at the backward.
function horizontalScale(profile, turn) {
  const calls = (profile.curve.at(-1)?.call ?? 0) + 1;
  const forward = profile.backward || calls;
  return (call) => (call <= forward ? PLOT.left + (turn - PLOT.left) * call / forward
    : turn + (PLOT.right - turn) * (call - forward) / (calls - forward));
}

function drawAxis(highest) {
  const unit = 1024 ** Math.min(3, Math.floor(Math.log2(highest) / 10));
  const power = 10 ** Math.floor(Math.log10(highest / unit / 4));
  const step = unit * power * [1, 2, 5, 10].find((factor) => unit * power * factor * 5 >= highest);
  const top = step * Math.ceil(highest / step);
  const y = (bytes) => PLOT.bottom - (PLOT.bottom - PLOT.top) * bytes / top;
  for (let tick = 0; tick * step <= top * NOTICEABLE; ++tick) {
    draw("line", { class: "grid", x1: PLOT.left, x2: PLOT.right, y1: y(tick * step), y2: y(tick * step) });
    draw("text", { x: PLOT.left - 8, y: y(tick * step) + 4, "text-anchor": "end" }, size(tick * step));
  }
  return y;
}

function drawPlot() {
  const { before, after } = data.memory;
  const y = drawAxis(Math.max(peakOf(before).bytes, peakOf(after).bytes, 4));
  const turn = after.backward ? PLOT.left + 0.4 * (PLOT.right - PLOT.left) : PLOT.right;
  const caption = (x, text) => draw("text", { x, y: PLOT.bottom + 18, "text-anchor": "middle" }, text);
  caption((PLOT.left + turn) / 2, "forward →");
  if (after.backward) {
    caption((turn + PLOT.right) / 2, "backward →");
    draw("line", { class: "turn", x1: turn, x2: turn, y1: PLOT.top, y2: PLOT.bottom });
  }
  ["before", "after"].forEach((side, index) => {
    const profile = data.memory[side], x = horizontalScale(profile, turn), peak = peakOf(profile);
    const steps = profile.curve.map(({ call, bytes }) => `H${x(call).toFixed(1)}V${y(bytes).toFixed(1)}`);
    draw("path", { class: side, d: `M${PLOT.left} ${y(0)}${steps.join("")}H${PLOT.right}V${y(0)}` });
    if (peak.bytes > 0) draw("circle", { class: side, cx: x(peak.call + 0.5), cy: y(peak.bytes), r: 4 });
    draw("circle", { class: side, cx: PLOT.left + 5 + 190 * index, cy: 10, r: 5 });
    draw("text", { class: "key", x: PLOT.left + 16 + 190 * index, y: 14 }, `${sentence(side)}: peak ${size(peak.bytes)}`);
  });
  const cursor = draw("line", { class: "cursor", y1: PLOT.top, y2: PLOT.bottom, visibility: "hidden" });
  byId("plot").onpointermove = (event) => {
    const pointer = new DOMPoint(event.clientX, event.clientY).matrixTransform(byId("plot").getScreenCTM().inverse());
    const at = Math.min(Math.max(pointer.x, PLOT.left), PLOT.right);
    for (const [name, value] of [["x1", at], ["x2", at], ["visibility", "visible"]]) cursor.setAttribute(name, value);
    byId("pointed").replaceChildren(...Object.entries({ Before: before, After: after }).map(([side, profile]) => {
      const x = horizontalScale(profile, turn);
      const point = profile.curve.findLast(({ call }) => x(call) <= at);
      return div("", point ? `${side}: ${size(point.bytes)}${describePoint(point)}` : "");
    }));
  };
}

function describePoint(point) {
  const { brief, module } = homeOf(point);
  return (brief && ` at ${brief}`) + (module && ` in ${module}`);
}

function describeRoles(holdings) {
  const roles = groupBy(holdings, (entry) => entry.role, "bytes").filter(({ total }) => total >= sum(holdings, "bytes") / 1000);
  return roles.map(({ key, total }) => `${size(total)} ${ROLES[key]}`).join(", ");
}

function showHoldings() {
  const profile = data.memory[byId("peak-side").value], peak = peakOf(profile);
  const holdings = profile.holdings.filter(isFound);
  const parts = holdings.length ? [describeRoles(holdings)] : [];
  const unlisted = peak.bytes - sum(profile.holdings, "bytes");
  if (unlisted >= 1 && terms.length === 0) parts.push(`${size(unlisted)} in tensors too small to list`);
  byId("roles").textContent = parts.length ? `${parts.join(", ")}.` : "";
  const misses = byId("peak-side").value === "after" ? rankMisses() : [];
  fillTable("holdings", groupBy(holdings, GROUPINGS[byId("peak-key").value], "bytes"), 10, ({ entries, total }) => {
    const tensors = groupBy(entries, (entry) => `${entry.type} from ${entry.op}`, "bytes")
      .map((kind) => `${whole(sum(kind.entries, "count"))} × ${kind.key}`);
    return [amountCell(size(total), total / peak.bytes), whereCell(entries, "bytes"), listCell(tensors, 2),
      [div("note", describeRoles(entries)), ...remedyCell(entries, misses, "bytes") ?? []]];
  }, "Nothing here is live at the peak.");
}

const memoryView = {
  build() {
    byId("profile").hidden = !data.memory;
    if (!data.memory) {
      byId("peaks").textContent = "These artifacts come from an earlier graphopt, which did not record it. Write them again.";
      return;
    }
    const { before, after } = data.memory, peak = peakOf(after);
    const part = after.backward && peak.call >= after.backward ? "backward" : "forward";
    byId("peaks").append(element("b", "", `Peak ${size(peakOf(before).bytes)} → ${size(peak.bytes)}.`),
      peak.bytes > 0 ? ` It is now reached in the ${part}${describePoint(peak)}.` : "");
    byId("counted").textContent = `An estimate from the tensors' sizes. The weights and inputs take a further ${size(after.inputs)}. `
      + (after.backward ? "Before is the step as autograd made it from the rewritten forward. An optimizer's state is not counted."
        : "There is no backward here, so what autograd would save is not counted.");
    addOptions("peak-key", Object.keys(GROUPINGS));
    drawPlot();
  },
  refresh() {
    if (data.memory) showHoldings();
  },
};
