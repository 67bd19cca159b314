// A reader's verdicts, kept in this browser, and their export as a table that `calibrate` and `train` take.
const reviewKey = one => `calfuse ${report.store} ${one.id}`;
const reviewOf = one => JSON.parse(localStorage.getItem(reviewKey(one)) ?? "{}");
let reviewedCase;

// A scan with a tumor trains nothing without an outline, and its empty mask would teach that it has none.
const lacksMask = (one, review) => one.volumes && review.label != report.absent && !review.mask && !one.outlined;

const isAccepted = (one, review) => review.label == one.prediction && !review.mask;

function showReview(one) {
  reviewedCase = one;
  find("#review").hidden = !one;
  if (!one) return;
  const review = reviewOf(one);
  find("#reviewed").disabled = find("#mask").disabled = !one.confidence;
  find("#reviewed").value = review.label ?? "";
  find("#note").value = review.note ?? "";
  find("#mask").value = review.mask ?? "";
  sayKept(one, review);
}

function sayKept(one, review) {
  // There is nothing to accept for a possible tumor, or once the reader has said otherwise.
  const corrected = review.label && review.label != one.prediction;
  find("#accept").disabled = !one.confidence || one.presence == "possible" || Boolean(corrected);
  const state = isAccepted(one, review) ? "Accepted." : "Your correction is kept.";
  find("#kept").textContent = !review.label ? "" : lacksMask(one, review) ? "To train on this, name a mask of the tumor." : state;
}

function markReviewed(one) {
  const review = reviewOf(one);
  one.reviewed = review.label ? (isAccepted(one, review) ? "accepted" : "corrected") : review.note || review.mask ? "note" : "";
  one.row.querySelector("mark").textContent = one.reviewed;
}

function keepReview() {
  const mask = find("#mask").value.trim().replace(/^"|"$/g, "");
  const review = {label: find("#reviewed").value, note: find("#note").value, mask};
  localStorage.setItem(reviewKey(reviewedCase), JSON.stringify(review));
  sayKept(reviewedCase, review);
  markReviewed(reviewedCase);
}

// A folder that was moved still knows its place from the page's address, unless a server shows it.
function fullPath(path) {
  const here = decodeURIComponent(location.pathname).replace(/[^/]*$/, "").replace(/^\/(?=\w:)/, "");
  return /^([/~\\]|\w:)/.test(path) ? path : (location.protocol == "file:" ? here : report.folder) + path;
}

function download(name, reviews) {
  const rows = reviews.map(([one, review]) => {
    const {path, patient, slice, frame} = one.source;
    const outline = review.label == report.absent ? "" : review.mask || (review.label && one.outlined ? one.source.mask : "");
    return [path, review.label, outline && fullPath(outline), patient, slice, frame, one.reviewed, review.note];
  });
  const cell = value => `"${String(value ?? "").replace(/^'*[=+\-@\t\r]/, "'$&").replaceAll('"', '""')}"`;
  const header = ["path", "label", "mask", "patient", "slice", "frame", "review", "note"];
  const text = [header, ...rows].map(row => row.map(cell).join(",") + "\r\n").join("");
  const href = URL.createObjectURL(new Blob(["\ufeff", text], {type: "text/csv"}));
  if (rows.length) Object.assign(document.createElement("a"), {href, download: name}).click();
}

// What `train` would refuse goes into a file of its own, so that nothing that a reader typed is lost.
function exportReviews() {
  const reviewed = report.cases.filter(one => one.reviewed).map(one => [one, reviewOf(one)]);
  const isReady = ([one, review]) => review.label && !lacksMask(one, review);
  const ready = reviewed.filter(isReady), unfinished = reviewed.filter(pair => !isReady(pair));
  download("reviews.csv", ready);
  download("unfinished_reviews.csv", unfinished);
  const rest = unfinished.length ? `, and ${unfinished.length} with no verdict or mask in unfinished_reviews.csv` : "";
  find("#listed").textContent = `${ready.length} exported${rest}`;
}

find("#reviewed").append(new Option("Not reviewed", ""), ...report.classes.map(name => new Option(name, name)));
find("#reviewed").onchange = find("#note").oninput = find("#mask").oninput = keepReview;
find("#accept").onclick = () => {
  find("#reviewed").value ||= reviewedCase.prediction;
  keepReview();
};
find("#export").onclick = exportReviews;
