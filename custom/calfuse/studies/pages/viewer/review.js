// A reader's verdicts, kept in this browser, and their export as a table that `calibrate` and `train` take.
const reviewKey = one => `calfuse ${report.store} ${one.id}`;
const reviewOf = one => JSON.parse(localStorage.getItem(reviewKey(one)) ?? "{}");

// What Accept stands for: the reference where there is one, and otherwise the model's answer. A possible tumor has none.
const proposalOf = one => one.label ?? (one.presence == "possible" ? null : one.prediction);

function stateOf(one, review) {
  if (!review.label) return review.note || review.mask ? "note" : "";
  return review.label == proposalOf(one) && !review.mask ? "accepted" : "corrected";
}

// The reader's own mask always stands. A tumor keeps the mask that came with it.
const maskOf = (one, review) => review.mask || (review.label && review.label != report.absent ? one.source.mask : "");

// Why `train` would refuse it, or would learn something false from it.
function problemOf(one, review) {
  if (!review.label) return "Choose a verdict.";
  if (review.label == report.absent) return review.mask ? "You named a mask, so choose the tumor's type." : "";
  return one.volumes && !maskOf(one, review) ? "To train on this, name a mask of the tumor." : "";
}

function showReview(one) {
  find("#review").hidden = !one;
  if (!one) return;
  const review = reviewOf(one), state = stateOf(one, review), proposal = proposalOf(one);
  for (const button of find("#verdicts").children) {
    Object.assign(button, {disabled: one.confidence == null, ariaPressed: button.value == review.label});
  }
  for (const name of ["note", "mask"]) if (document.activeElement != find(`#${name}`)) find(`#${name}`).value = review[name] ?? "";
  find("#accept").textContent = one.label ? "Keep the reference" : "Accept";
  find("#accept").disabled = !proposal || Boolean(review.label && review.label != proposal);
  find("#clear").disabled = !review.label;
  find("#kept").textContent = state && (problemOf(one, review) || (state == "accepted" ? "Accepted." : "Your correction is kept."));
}

function showAllReviews() {
  for (const one of report.cases) {
    const review = reviewOf(one), isOverruled = review.label && review.label != proposalOf(one);
    one.row.querySelector("mark").textContent = stateOf(one, review);
    one.row.querySelector("span").textContent = isOverruled ? `${review.label.replaceAll("_", " ")}, by the reader` : one.summary;
  }
  if (find("#filter").value == "open") list();
  showReview(current);
}

function keepReview(change) {
  localStorage.setItem(reviewKey(current), JSON.stringify({...reviewOf(current), ...change}));
  showAllReviews();
}

// A folder that was moved still knows its place from the page's address, unless a server shows it.
function fullPath(path) {
  const here = decodeURIComponent(location.pathname).replace(/[^/]*$/, "").replace(/^\/(?=\w:)/, "");
  return /^([/~\\]|\w:)/.test(path) ? path : (location.protocol == "file:" ? here : report.folder) + path;
}

function download(name, reviews) {
  const rows = reviews.map(([one, review]) => {
    const {path, patient, slice, frame, mask_labels} = one.source, mask = maskOf(one, review);
    const labels = mask && !review.mask ? mask_labels : "";
    return [path, review.label, mask && fullPath(mask), labels, patient, slice, frame, stateOf(one, review), review.note];
  });
  const cell = value => `"${String(value ?? "").replace(/^'*[=+\-@\t\r]/, "'$&").replaceAll('"', '""')}"`;
  const header = ["path", "label", "mask", "mask_labels", "patient", "slice", "frame", "review", "note"];
  const text = [header, ...rows].map(row => row.map(cell).join(",") + "\r\n").join("");
  const href = URL.createObjectURL(new Blob(["\ufeff", text], {type: "text/csv"}));
  if (rows.length) element("a", "", {href, download: name}).click();
}

// Unfinished reviews go into a file of their own, so that nothing that a reader typed is lost.
function exportReviews() {
  const reviewed = report.cases.map(one => [one, reviewOf(one)]).filter(pair => stateOf(...pair));
  const ready = reviewed.filter(pair => !problemOf(...pair)), unfinished = reviewed.filter(pair => problemOf(...pair));
  download("reviews.csv", ready);
  download("unfinished_reviews.csv", unfinished);
  const rest = unfinished.length ? `, and ${unfinished.length} in unfinished_reviews.csv` : "";
  find("#listed").textContent = `${ready.length} exported${rest}`;
}

for (const [value, text] of report.verdicts) {
  const onclick = () => keepReview({label: value});
  find("#verdicts").append(element("button", text, {type: "button", value, onclick}));
}
find("#note").oninput = event => keepReview({note: event.target.value});
find("#mask").oninput = event => keepReview({mask: event.target.value.trim().replace(/^"|"$/g, "")});
find("#accept").onclick = () => keepReview({label: proposalOf(current)});
find("#clear").onclick = () => keepReview({label: ""});
find("#export").onclick = exportReviews;
addEventListener("storage", showAllReviews);
