// The list of cases, and which one is open. The address names it, so that Back, a reload and a copied link all work.
const percent = share => share > 0.9995 ? ">99.9%" : (100 * share).toFixed(1) + "%";
const columns = {patient: "Case", presence: "Presence", tumor_probability: "Tumor", type: "Most like", volume_ml: "ml", flags: "Flags"};
if (report.cases.some(one => one.label)) Object.assign(columns, {label: "Label", dice: "Dice"});
const filters = {
  all: () => true,
  tumors: one => ["tumor", "possible"].includes(one.presence),
  flagged: one => one.flags || !one.confidence,
  missed: one => one.missed,
  wrong: one => one.wrong,
  open: one => !reviewOf(one).label,
};
const formats = {tumor_probability: percent, volume_ml: ml => ml.toFixed(1), dice: dice => dice.toFixed(2)};
const firstCase = report.cases.find(one => one.confidence) ?? report.cases[0];
let current;

function element(tag, text, properties = {}) {
  return Object.assign(document.createElement(tag), {textContent: text}, properties);
}

function rowOf(one) {
  const row = document.createElement("tr");
  const link = element("a", one.patient, {href: `#case=${one.id}`, title: one.patient});
  row.insertCell().append(link, element("small", [one.date, one.series].filter(Boolean).join(" · ")), element("mark", ""));
  for (const name of Object.keys(columns).slice(1)) {
    row.insertCell().textContent = one[name] == null ? "" : (formats[name] ?? String)(one[name]);
  }
  row.onclick = event => {
    if (event.target != link) return link.click();
    find("#reading").scrollIntoView({block: "nearest"});
  };
  return row;
}

function list() {
  const wanted = find("#search").value.trim().toLowerCase();
  const said = one => [one.patient, one.series, one.date, one.presence, one.prediction, one.flags, one.reason, ...one.spots.map(spot => spot.text)];
  const matches = one => wanted.split(/\s+/).every(word => said(one).join(" ").toLowerCase().includes(word));
  const shown = report.cases.filter(filters[find("#filter").value]).filter(matches);
  find("#list tbody").replaceChildren(...shown.map(one => one.row));
  find("#listed").textContent = `${shown.length} of ${report.cases.length}`;
}

function sortBy(name, heading) {
  const sign = heading.ariaSort == "ascending" ? -1 : 1;
  for (const other of heading.parentNode.children) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const byText = (a, b) => (a ?? "").localeCompare(b ?? "", "en", {numeric: true});
  const compare = name in formats ? (a, b) => (a ?? -1) - (b ?? -1) : byText;
  report.cases.sort((a, b) => sign * compare(a[name], b[name]));
  list();
}

// scrollIntoView would move the whole page too.
function scrollListTo({offsetTop, offsetHeight}) {
  const pane = find("#list"), heading = find("#list thead").offsetHeight;
  pane.scrollTop = Math.min(Math.max(pane.scrollTop, offsetTop + offsetHeight - pane.clientHeight), offsetTop - heading);
}

function openCase(one) {
  current?.row.classList.remove("open");
  current = one;
  one?.row.classList.add("open");
  if (one?.row.isConnected) scrollListTo(one.row);
  find("#viewer h3").textContent = one ? [one.patient, one.date].filter(Boolean).join(", ") : "No such case";
  const said = one ? [one.verdict, one.flags, one.reason, one.visit?.text] : ["The address names a case that this report lacks."];
  find("#verdict").textContent = said.filter(Boolean).join(" · ");
  find("#lesions").replaceChildren(...(one?.spots ?? []).map(spot => report.shown
    ? element("button", spot.text, {type: "button", onclick: () => goToLesion(spot.number)})
    : element("span", spot.text)));
  if (report.shown) {
    showScan(one);
    showReview(one);
  }
}

function followAddress() {
  const id = location.hash.match(/^#case=(.*)/)?.[1];
  if (id) openCase(report.cases.find(one => one.id == id));
  else if (!location.hash || !current) openCase(firstCase);
}

function fitScreen() {
  const below = innerHeight - find("#reading").getBoundingClientRect().top - scrollY - 8;
  find("#reading").style.setProperty("--height", `${below > 420 ? below : innerHeight - 16}px`);
}

for (const [name, title] of Object.entries(columns)) {
  const heading = find("#list thead tr").appendChild(element("th", ""));
  heading.append(element("button", title, {type: "button", onclick: () => sortBy(name, heading)}));
}
for (const one of report.cases) {
  one.row = rowOf(one);
  if (report.shown) markReviewed(one);
}
find("#search").oninput = find("#filter").onchange = list;
addEventListener("hashchange", followAddress);
addEventListener("resize", fitScreen);
addEventListener("pageshow", list);
fitScreen();
list();
followAddress();
