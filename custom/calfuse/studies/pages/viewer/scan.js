// The open case's images and their tools. The other visit follows the same cursor, through the motion between the two.
const LEGEND = {outline: "lesions in orange", whole: "with edema in violet", reference: "reference in green", model: "the model's in blue"};
const HEAD_MM = 220;
const arrived = new Map();
let shownCase, panes = [], cursor, centre, isPanned, lastZoom = 1, pictureOffset = [0, 0];

// Each file of cases/ calls this. A page that was opened from a disk may load scripts, but no other files.
function caseLoaded(id, content) {
  arrived.set(id, content);
}

async function loadCase(one) {
  await new Promise((onload, onerror) => document.head.append(element("script", "", {src: `cases/${one.id}.js`, onload, onerror})));
  const content = arrived.get(one.id), masks = {};
  for (const [name, base64] of Object.entries(content.overlays)) masks[name] = await readVolume(base64);
  const candidates = one.spots.filter(spot => spot.is_candidate).map(spot => content.centres[spot.number]);
  const names = Object.fromEntries(one.spots.map(spot => [spot.number, spot.shown_as]));
  return {...content, masks, candidates, names, scan: await readVolume(content.scan), toStack: matrixOf(content.toStack), fromStack: matrixOf(content.fromStack)};
}

// The window and the zoom stay from case to case. With `inPlace`, so does the position.
async function showScan(one, inPlace = false) {
  [shownCase, panes] = [one, []];
  arrived.clear();
  find("#stage").dataset.case = "";
  for (const pane of [find("#own"), find("#other")]) pane.replaceChildren();
  find("#compare").parentNode.hidden = !one?.visit;
  find("#compare + span").textContent = `${one?.visit?.which} visit`;
  find("#baseline").parentNode.hidden = !(one?.baseline && find("#compare").checked);
  find("#tools").classList.toggle("picture", !one?.volumes);
  if (!one?.volumes) return showPicture(one);
  const visit = find("#compare").checked && (find("#baseline").checked && one.baseline || one.visit);
  const other = visit && report.cases.find(each => each.id == visit.id);
  const contents = await Promise.all((other ? [one, other] : [one]).map(loadCase)).catch(() => null);
  if (one != shownCase) return;
  if (!contents) return showPicture(one);
  find("#tools").hidden = find("#own").hidden = !(find("#pictures").hidden = true);
  find("#other").hidden = !other;
  find("#other").classList.toggle("earlier", visit?.which != "Later");
  panes = [{box: find("#own"), content: contents[0], motion: new DOMMatrix(), title: other ? `This visit: ${one.date}. ` : ""}];
  if (other) panes.push({box: find("#other"), content: contents[1], motion: matrixOf(visit.motion), title: `${visit.which}: ${other.date}. `});
  const drawn = Object.keys(LEGEND).filter(name => name in contents[0].masks).map(name => LEGEND[name]);
  find("#outline + span").textContent = ["Outlines", ...drawn, ...contents[0].candidates.length ? ["candidates dashed"] : []].join(", ");
  find("#slice").max = contents[0].numbers.length - 1;
  arrangePlanes();
  inPlace ? draw() : goToSpot(firstSpot(one));
  find("#stage").dataset.case = one.id;
}

function showPicture(one) {
  find("#own").hidden = find("#other").hidden = !(find("#pictures").hidden = false);
  find("#tools").hidden = !one?.picture;
  find("#outline + span").textContent = one?.picture ?? "";
  const picture = element("img", "", {alt: one?.picture || "Key slice", title: one?.picture || "", draggable: false});
  picture.onpointermove = ({buttons, movementX, movementY}) => {
    if (buttons) pictureOffset = [pictureOffset[0] + movementX, pictureOffset[1] + movementY];
    drawPicture();
  };
  picture.onerror = () => picture.replaceWith("There is no picture. Keep the folders cases and key_slices beside this page.");
  find("#pictures").replaceChildren(one?.volumes || one?.picture ? picture : "This case has no picture.");
  pictureOffset = [0, 0];
  drawPicture();
}

// At the sliders' own values, a picture looks as it was saved.
function drawPicture() {
  const picture = find("#pictures img"), [level, window] = ["#level", "#window"].map(name => Math.max(1, find(name).value) / find(name).defaultValue);
  if (!picture || find("#pictures").hidden) return;
  const source = find("#outline").checked || !shownCase.picture ? `key_slices/${shownCase.id}-0.png` : `cases/${shownCase.id}.png`;
  if (picture.getAttribute("src") != source) picture.src = source;
  picture.style.filter = `brightness(${1 / level}) contrast(${level / window})`;
  picture.style.transform = `translate(${pictureOffset[0]}px, ${pictureOffset[1]}px) scale(${find("#zoom").value})`;
}

// The plane in which the scan was acquired comes first.
function arrangePlanes() {
  const {scan, fromStack} = panes[0].content, ends = [0, 1].map(k => transformed(scan.toVoxel.multiply(fromStack), [k, 0, 0]));
  const isAcquired = plane => Math.abs(ends[1][axesOf(scan, plane).normal] - ends[0][axesOf(scan, plane).normal]) > 0.01;
  const planes = Object.keys(PLANES).sort((a, b) => isAcquired(b) - isAcquired(a)).slice(0, find("#planes").checked ? 3 : 1);
  for (const pane of panes) {
    pane.canvases = planes.map(plane => withPointer(element("canvas", "", {plane}), pane));
    pane.box.classList.toggle("three", planes.length > 1);
    pane.box.replaceChildren(...pane.canvases, element("span", ""));
  }
}

function draw() {
  drawPicture();
  if (!panes.length || !find("#stage").clientHeight) return;
  const [level, window, zoom] = ["#level", "#window", "#zoom"].map(name => Number(find(name).value)), {scan} = panes[0].content;
  const fieldMm = Math.max(...scan.size.map((count, axis) => count * scan.steps[axis]));
  const spanMm = (panes[0].content.placed ? Math.min(fieldMm, HEAD_MM) : fieldMm) / zoom;
  for (const {box, content, motion, title, canvases} of [...panes].reverse()) {
    const view = {level, window, spanMm, outlines: find("#outline").checked, showsCursor: canvases.length > 1};
    Object.assign(view, {cursor: transformed(motion, cursor), centre: transformed(motion, centre)});
    for (const canvas of canvases) drawSlice(canvas, content, canvas.plane, view);
    const position = Math.round(transformed(content.toStack, view.cursor)[0]), number = content.numbers[position];
    find("#place").textContent = number == null ? "No slice here" : `Slice ${number}`;
    find("#slice").value = position;
    box.lastChild.textContent = title + find("#place").textContent;
  }
}

// A case opens on the largest missed lesion of its reference, or else on its first spot. Spot 0 is the key slice.
const firstSpot = one => (one.spots.find(spot => spot.number < 0) ?? one.spots[0])?.number ?? 0;
const middleOf = ({scan}) => transformed(scan.toPlace, scan.size.map(count => (count - 1) / 2));

function goToSpot(number) {
  [pictureOffset, isPanned, lastZoom] = [[0, 0], false, Number(find("#zoom").value)];
  if (panes.length) {
    cursor = panes[0].content.centres[number];
    centre = lastZoom > 1 ? cursor : middleOf(panes[0].content);
  }
  draw();
}

// Zooming in holds the cursor, or a view that was panned, in its place. Zooming out returns to the whole head.
function zoom() {
  const now = Number(find("#zoom").value), toward = (target, share) => centre.map((mm, axis) => target[axis] + share * (mm - target[axis]));
  const left = now > 1 ? (now - 1) / (lastZoom - 1) : 0;
  if (now < lastZoom) pictureOffset = pictureOffset.map(pixels => left * pixels);
  if (panes.length && now < lastZoom) centre = toward(middleOf(panes[0].content), left);
  else if (panes.length && !isPanned) centre = toward(cursor, lastZoom / now);
  lastZoom = now;
  draw();
}

function reset() {
  for (const name of ["#level", "#window", "#zoom"]) find(name).value = find(name).defaultValue;
  goToSpot(firstSpot(shownCase));
}

function goToSlice(position) {
  const {toStack, fromStack, numbers} = panes[0].content, [, row, column] = transformed(toStack, cursor);
  cursor = transformed(fromStack, [Math.max(0, Math.min(numbers.length - 1, position)), row, column]);
  draw();
}

function withPointer(canvas, pane) {
  const inOwnScan = place => transformed(pane.motion.inverse(), place);
  const placeAt = (x, y) => inOwnScan(canvas.placeAt(x, y));
  const add = (name, amount) => find(name).value = Number(find(name).value) + amount;
  let dragged = 0, scrolled = 0;
  canvas.oncontextmenu = event => event.preventDefault();
  canvas.onpointerdown = event => {
    dragged = 0;
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = ({buttons, movementX, movementY}) => {
    if (!buttons) return;
    dragged += Math.abs(movementX) + Math.abs(movementY);
    if (buttons == 2) {
      add("#window", movementX);
      add("#level", movementY);
    } else {
      const [from, to] = [placeAt(0, 0), placeAt(movementX, movementY)];
      centre = centre.map((mm, axis) => mm + from[axis] - to[axis]);
      isPanned = true;
    }
    draw();
  };
  canvas.onclick = ({offsetX, offsetY}) => {
    if (dragged < 4) cursor = placeAt(offsetX, offsetY);
    draw();
  };
  canvas.onwheel = event => {
    event.preventDefault();
    // A trackpad sends dozens of small steps for one swipe.
    scrolled += event.deltaY * (event.deltaMode ? 40 : 1);
    if (Math.abs(scrolled) < 60) return;
    cursor = inOwnScan(canvas.placeAfter(-Math.sign(scrolled)));
    scrolled = 0;
    draw();
  };
  return canvas;
}

addEventListener("keydown", event => {
  const {top, bottom} = find("#stage").getBoundingClientRect(), isInView = top < innerHeight - 100 && bottom > 100;
  const isTyping = event.target.matches("input:not([type=checkbox], [type=range]), select");
  if (event.ctrlKey || event.metaKey || event.altKey || isTyping || !isInView) return;
  const key = event.key.toLowerCase(), step = {arrowup: 1, arrowright: 1, arrowdown: -1, arrowleft: -1}[key];
  if (key in {o: 1, n: 1, p: 1}) find({o: "#outline", n: "#next", p: "#previous"}[key]).click();
  if (key == "k" && shownCase) goToSpot(firstSpot(shownCase));
  if (step && panes.length && !event.target.matches("[type=range]")) {
    event.preventDefault();
    goToSlice(Number(find("#slice").value) + step);
  }
});
new ResizeObserver(draw).observe(find("#stage"));
find("#level").oninput = find("#window").oninput = find("#outline").onchange = draw;
find("#zoom").oninput = zoom;
find("#planes").onchange = () => {
  arrangePlanes();
  draw();
};
find("#slice").oninput = event => goToSlice(Number(event.target.value));
find("#reset").onclick = reset;
find("#compare").onchange = find("#baseline").onchange = () => showScan(shownCase, panes.length > 0);
