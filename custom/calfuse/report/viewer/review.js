// A reader's verdicts, kept in this browser, and their export as a table that `calibrate` and `train` take.
const reviewKey = one => `calfuse ${report.store} ${one.id}`;
const reviewOf = one => JSON.parse(localStorage.getItem(reviewKey(one)) ?? "{}");
let reviewedCase;

// A scan with a tumor trains nothing without an outline, and its empty mask would teach that it has none.
const lacksMask = (one, review) => one.volumes && review.label != report.absent && !review.mask && !one.outlined;

function showReview(one) {
  reviewedCase = one;
  find("#review").hidden = !one?.confidence;
  if (!one?.confidence) return;
  const review = reviewOf(one);
  find("#accept").disabled = one.presence == "possible";  // There is no verdict to accept.
  find("#reviewed").value = review.label ?? "";
  find("#note").value = review.note ?? "";
  find("#mask").value = review.mask ?? "";
  sayKept(one, review);
}

function sayKept(one, review) {
  const state = review.label == one.prediction ? "Accepted." : "Corrected.";
  find("#kept").textContent = !review.label ? "" : lacksMask(one, review) ? "To export this, name a mask of the tumor." : state;
}

function keepReview() {
  const mask = find("#mask").value.trim().replace(/^"|"$/g, "");
  const review = {label: find("#reviewed").value, note: find("#note").value, mask};
  localStorage.setItem(reviewKey(reviewedCase), JSON.stringify(review));
  sayKept(reviewedCase, review);
}

function exportReviews() {
  const folder = decodeURIComponent(location.pathname).replace(/[^/]*$/, "").replace(/^\/(?=\w:)/, "");
  const whole = path => /^([/~\\]|\w:)/.test(path) ? path : folder + path;
  const reviewed = report.cases.map(one => [one, reviewOf(one)]).filter(([, review]) => review.label);
  const ready = reviewed.filter(([one, review]) => !lacksMask(one, review));
  const rows = ready.map(([one, {label, note, mask}]) => {
    const {path, patient, slice, frame} = one.source, outline = label == report.absent ? "" : mask || one.source.mask;
    return [path, label, outline && whole(outline), patient, slice, frame, label == one.prediction && !mask ? "accepted" : "corrected", note];
  });
  const cell = value => `"${String(value ?? "").replace(/^'*[=+\-@\t\r]/, "'$&").replaceAll('"', '""')}"`;
  const header = ["path", "label", "mask", "patient", "slice", "frame", "review", "note"];
  const text = [header, ...rows].map(row => row.map(cell).join(",") + "\r\n").join("");
  const left = reviewed.length - ready.length;
  find("#listed").textContent = `${rows.length} exported` + (left ? `; ${left} left out for want of a mask` : "");
  const href = URL.createObjectURL(new Blob(["\ufeff", text], {type: "text/csv"}));
  if (rows.length) Object.assign(document.createElement("a"), {href, download: "reviews.csv"}).click();
}

find("#reviewed").append(new Option("Not reviewed", ""), ...report.classes.map(name => new Option(name, name)));
find("#reviewed").onchange = find("#note").oninput = find("#mask").oninput = keepReview;
find("#accept").onclick = () => {
  find("#reviewed").value = reviewedCase.prediction;
  keepReview();
};
find("#export").onclick = exportReviews;
