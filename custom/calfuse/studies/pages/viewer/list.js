// The list of cases, and which one is open. The address names it, so that Back, a reload and a copied link all work.
const FILTERS = {
  all: () => true,
  tumors: one => ["tumor", "possible"].includes(one.presence),
  flagged: one => one.flags || one.confidence == null,
  missed: one => one.missed,
  wrong: one => one.wrong,
  open: one => !reviewOf(one).label,
};
const nameOf = one => [one.patient, one.date].filter(Boolean).join(", ");
const ORDERS = {
  urgency: () => 0,
  name: (a, b) => nameOf(a).localeCompare(nameOf(b), "en", {numeric: true}),
  volume: (a, b) => (b.volume_ml ?? -1) - (a.volume_ml ?? -1),
  dice: (a, b) => (a.dice ?? 2) - (b.dice ?? 2),
};
let current, ordered, listed;

function rowOf(one) {
  const row = element("li", ""), link = element("a", "", {href: `#case=${one.id}`, title: nameOf(one)});
  link.append(element("b", nameOf(one)), element("span", one.summary), element("mark", ""));
  row.append(link);
  return row;
}

// The folders that all inputs share tell none apart, so they count only for a text that is itself a path.
const paths = report.cases.map(one => one.source?.path ?? "").sort();
const sharedLength = paths[0].slice(0, [...paths[0], ""].findIndex((letter, at) => letter != paths.at(-1)[at])).search(/[^/\\]*$/);

// Any part of the name, the patient's id or the path, or the start of a word of the summary.
function matches(one, wanted) {
  const words = one.summary.toLowerCase().split(/[\s,;]+/).filter(word => !/^\d/.test(word)), path = one.source?.path ?? "";
  const names = text => [nameOf(one), one.source?.patient, /[/\\]/.test(text) ? path : path.slice(sharedLength)].join("\n");
  return wanted.every(text => names(text).toLowerCase().includes(text) || words.some(word => word.startsWith(text)));
}

function list() {
  const wanted = find("#search").value.trim().toLowerCase().split(/\s+/);
  ordered = [...report.cases].sort(ORDERS[find("#order").value]);
  listed = ordered.filter(one => FILTERS[find("#filter").value](one) && matches(one, wanted));
  find("#list").replaceChildren(...listed.map(one => one.row));
  find("#listed").textContent = `${listed.length} of ${report.cases.length}`;
}

function openCase(one) {
  current?.row.classList.remove("open");
  current = one;
  if (one) {
    one.row.classList.add("open");
    // scrollIntoView would move the whole page too.
    const pane = find("#list"), {offsetTop, offsetHeight} = one.row;
    pane.scrollTop = Math.min(Math.max(pane.scrollTop, offsetTop + offsetHeight - pane.clientHeight), offsetTop);
  }
  find("#viewer h3").textContent = one ? nameOf(one) : "No such case";
  const lines = one ? [...one.lines, one.visit?.text] : ["The address names a case that this report lacks."];
  find("#verdict").replaceChildren(...lines.filter(Boolean).map(line => element("p", line)));
  find("#verdict").prepend(element("p", one?.series ?? "", {className: "quiet"}));
  find("#lesions").replaceChildren(...(one?.spots ?? []).map(spot => report.shown && one.volumes
    ? element("button", spot.text, {type: "button", onclick: () => goToSpot(spot.number)})
    : element("p", spot.text)));
  find("#viewer").scrollTop = 0;
  if (report.shown) {
    document.activeElement.matches("#note, #mask") && document.activeElement.blur();
    showScan(one);
    showReview(one);
  }
}

function followAddress() {
  const id = location.hash.match(/^#case=(.*)/)?.[1], folded = find("#reading").closest("details");
  if (id && folded) folded.open = true;
  if (id) openCase(report.cases.find(one => one.id == id));
  else if (!location.hash || !current) openCase(report.cases.find(one => one.confidence != null) ?? report.cases[0]);
  if (id) find("#reading").scrollIntoView({block: "nearest"});
}

function stepCase(step) {
  // The open case may just have left the list, as one does under "Not reviewed".
  const place = ordered.indexOf(current), shown = new Set(listed);
  const next = (step > 0 ? ordered.slice(place + 1) : ordered.slice(0, Math.max(0, place)).reverse()).find(one => shown.has(one));
  if (next) location.hash = `case=${next.id}`;
}

// The viewer fills the rest of the first screen, if that leaves its images room, and otherwise a screen of its own.
function fitScreen() {
  const below = innerHeight - find("#reading").getBoundingClientRect().top - scrollY - 8;
  const fits = below > 560 && !find("#reading").closest("details");
  find("#reading").style.setProperty("--height", `${fits ? below : innerHeight - 16}px`);
}

for (const one of report.cases) one.row = rowOf(one);
find("#search").oninput = find("#filter").onchange = find("#order").onchange = list;
find("#previous").onclick = () => stepCase(-1);
find("#next").onclick = () => stepCase(1);
addEventListener("hashchange", followAddress);
addEventListener("resize", fitScreen);
addEventListener("pageshow", list);
fitScreen();
list();
followAddress();
if (report.shown) showAllReviews();
