// The search box. It takes a part of a path as `explain` does, and every word must match.

function patternOf(word) {
  const path = word.replace(/^self\./, "").replace(/\[['"]?(\w+)['"]?\]/g, ".$1");
  const spell = (text) => text.replace(/[\\^$+?()[\]{}|]/g, "\\$&").replace(/[._]/g, "[._]").replace(/\*+/g, ".*");
  const before = /^\d/.test(word) ? "(?<!\\d)" : "", after = /\d$/.test(path) ? "(?!\\d)" : "";
  return new RegExp(`${before}(?:${spell(path)}|${spell(word)})${after}`, "i");
}

// A word that is in a module's name means that module, and not each line that mentions it.
function termOf(word) {
  const pattern = patternOf(word);
  const has = (text) => pattern.test(text);
  const named = data.places.map((place) => has(place.module) || place.weights.some(has));
  const isName = named.includes(true);
  const isOnLine = (place) => has(place.brief) || has(data.source[place.line]?.text ?? "");
  return { has, isName, places: isName ? named : data.places.map(isOnLine) };
}

let terms = [];

function isFound(entry) {
  return terms.every(({ has, isName, places }) => {
    const texts = [entry.path, entry.op, entry.pass, entry.code, entry.rule];
    if (!isName) texts.push(entry.message, entry.text, entry.type);
    return entry.places.some((place) => places[place]) || texts.some((text) => text && has(text));
  });
}

function readSearch() {
  terms = byId("search").value.split(/\s+/).filter(Boolean).map(termOf);
  const names = terms.filter((term) => term.isName);
  const places = data.places.filter((_, index) => names.length && names.every((term) => term.places[index]));
  const modules = new Set(places.map((place) => place.module).filter(Boolean));
  const subject = modules.size ? `${several(modules.size, "module")}: ${describeModules(modules)}` : `“${byId("search").value.trim()}”`;
  byId("found").replaceChildren(`Showing only ${subject}. `, link("Show everything", () => search("")));
  byId("found").hidden = terms.length === 0;
}

function search(text) {
  byId("search").value = text;
  readSearch();
  showView();
}
