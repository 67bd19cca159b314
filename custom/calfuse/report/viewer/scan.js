// The open case in three planes, through NiiVue, or its key slices in a browser with no WebGL.
const COLOURS = {whole: [180, 140, 255], outline: [255, 176, 0], reference: [60, 220, 130], model: [70, 200, 255]};
const hasWebGL = Boolean(document.createElement("canvas").getContext("webgl2"));
const panes = {own: {}, other: {}};
const arrived = new Map();
let library, shownCase, queue = Promise.resolve();

function loadScript(src) {
  return new Promise((resolve, reject) => {
    const script = Object.assign(document.createElement("script"), {src, onerror: reject});
    script.onload = () => resolve(script.remove());
    document.head.append(script);
  });
}

// Each file of cases/ calls this.
function caseLoaded(id, content) {
  arrived.set(id, content);
}

const transformed = (matrix, point) => matrix.slice(0, 3).map(row => row[3] + point.reduce((sum, x, k) => sum + row[k] * x, 0));
const crosshair = pane => Array.from(pane.view.frac2mm(pane.view.scene.crosshairPos, 0, true)).slice(0, 3);

async function fill(name, id) {
  await Promise.all([library ??= loadScript("cases/niivue.js"), loadScript(`cases/${id}.js`)]);
  const pane = panes[name], content = arrived.get(id);
  arrived.delete(id);
  if (!pane.view) {
    pane.view = new niivue.Niivue({
      sliceType: niivue.SLICE_TYPE.MULTIPLANAR, multiplanarShowRender: niivue.SHOW_RENDER.NEVER,
      isRadiologicalConvention: true, sagittalNoseLeft: true, dragAndDropEnabled: false, loadingText: "",
      crosshairColor: [0.4, 0.7, 1, 0.7], crosshairWidth: 1, crosshairGap: 12, clipPlaneHotKey: "", viewModeHotKey: "",
    });
    await pane.view.attachToCanvas(find(`#${name} canvas`));
    pane.view.canvas.removeAttribute("tabindex");
    pane.view.onLocationChange = name == "own" ? followCrosshair : followOther;
    pane.edges = find(`#${name} .edges`);
    const drawScene = pane.view.drawScene.bind(pane.view);
    pane.view.drawScene = () => {
      drawScene();
      pane.drawing ??= requestAnimationFrame(() => {
        pane.drawing = null;
        drawEdges(pane);
      });
    };
  }
  const scan = await niivue.NVImage.loadFromBase64({base64: content.scan, name: "scan.nii.gz"}), outlines = [];
  for (const [kind, base64] of Object.entries(content.overlays)) {
    const image = await niivue.NVImage.loadFromBase64({base64, name: `${kind}.nii.gz`});
    outlines.push({voxels: image.img2RAS(), size: image.dimsRAS.slice(1, 4), colour: COLOURS[kind]});
  }
  pane.content = null;
  while (pane.view.volumes.length) pane.view.removeVolumeByIndex(pane.view.volumes.length - 1);
  pane.view.addVolume(scan);
  pane.view.opts.isOrientationTextVisible = content.placed;
  Object.assign(pane, {content, outlines});
}

// Where a case opens. 0 is a missed lesion of the reference, or else the key slice.
const firstSpot = one => (one.missed && one.dice != null) || !one.spots.length ? 0 : 1;

function showScan(one) {
  shownCase = one;
  const live = Boolean(one?.volumes && hasWebGL);
  find("#stage").hidden = !one?.confidence;
  find("#tools").hidden = find("#own").hidden = !live;
  find("#other").hidden = !(live && one.visit && find("#compare").checked);
  find("#pictures").hidden = live;
  find("#compare").parentNode.hidden = !one?.visit;
  find("#compare + span").textContent = `${one?.visit?.which} visit`;
  find("#stage").dataset.case = "";
  find("#own").style.visibility = find("#other").style.visibility = "hidden";
  if (live) queue = queue.then(() => one == shownCase && showVolumes(one)).catch(() => showPictures(one));
  else if (one) showPictures(one);
}

async function showVolumes(one) {
  await fill("own", one.id);
  if (!find("#other").hidden) await fill("other", one.visit.id);
  if (one != shownCase) return;
  const legend = {whole: "whole lesion in violet", reference: "reference in green", model: "the model's in blue"};
  const drawn = Object.keys(legend).filter(kind => kind in panes.own.content.overlays).map(kind => legend[kind]);
  find("#outline + span").textContent = ["Outline", ...drawn].join(", ");
  find("#slice").max = panes.own.content.numbers.length - 1;
  find("#own").style.visibility = find("#other").style.visibility = "";
  visiblePanes().forEach(pane => pane.view.resizeListener());
  applyTools();
  goToLesion(firstSpot(one));
  find("#stage").dataset.case = one.id;
}

function showPictures(one) {
  if (one != shownCase) return;
  find("#tools").hidden = find("#own").hidden = find("#other").hidden = !(find("#pictures").hidden = false);
  const numbers = one.volumes ? [...firstSpot(one) ? [] : [0], ...one.spots.map(spot => spot.number)] : one.picture != null ? [0] : [];
  const pictures = numbers.map(number => {
    const alt = number ? `Key slice of lesion ${number}` : one.picture || "Key slice";
    const picture = Object.assign(new Image(), {src: `key_slices/${one.id}-${number}.png`, alt, title: alt, id: `lesion-${number}`});
    picture.onerror = () => picture.replaceWith("No picture: keep the folders cases and key_slices beside this page.");
    return picture;
  });
  find("#pictures").replaceChildren(...pictures.length ? pictures : ["Only the first single slices have a picture."]);
}

const visiblePanes = () => Object.keys(panes).filter(name => panes[name].content && !find(`#${name}`).hidden).map(name => panes[name]);

function moveTo(pane, place) {
  pane.view.scene.crosshairPos = pane.view.mm2frac(place, 0, true);
  const zoom = Number(find("#zoom").value), middle = pane.view.frac2mm([0.5, 0.5, 0.5]), here = pane.view.frac2mm(pane.view.scene.crosshairPos);
  pane.view.scene.pan2Dxyzmm = [...[0, 1, 2].map(k => zoom > 1 ? zoom * (middle[k] - here[k]) * (1 - 1 / zoom) + (1 - zoom) * middle[k] : 0), zoom];
  pane.view.drawScene();
}

function goToLesion(number) {
  if (find("#own").hidden) return find(`#lesion-${number}`)?.scrollIntoView({block: "nearest", inline: "center"});
  if (!panes.own.content) return;
  moveTo(panes.own, panes.own.content.centres[number] ?? panes.own.content.centres[1]);
  followCrosshair();
}

const positionOf = pane => Math.round(transformed(pane.content.toStack, crosshair(pane))[0]);

function sliceName(pane) {
  const number = pane.content.numbers[positionOf(pane)];
  return number == null ? "No slice here" : `Slice ${number}`;
}

function followCrosshair(moveOther) {
  const {content} = panes.own;
  if (!content) return;
  const place = crosshair(panes.own);
  find("#slice").value = positionOf(panes.own);
  find("#place").textContent = sliceName(panes.own);
  if (!visiblePanes().includes(panes.other)) return;
  const {which, id, motion} = shownCase.visit;
  if (moveOther !== false) moveTo(panes.other, transformed(motion, place));
  find("#other span").textContent = `${which}: ${report.cases.find(one => one.id == id).date}. ${sliceName(panes.other)}`;
}

function followOther() {
  if (!visiblePanes().includes(panes.other) || !panes.own.content) return;
  moveTo(panes.own, transformed(shownCase.visit.back, crosshair(panes.other)));
  followCrosshair(false);
}

function goToSlice(position) {
  const {content} = panes.own;
  if (!content || find("#own").hidden) return;
  const [, row, column] = transformed(content.toStack, crosshair(panes.own));
  const inside = Math.max(0, Math.min(content.numbers.length - 1, position));
  panes.own.view.scene.crosshairPos = panes.own.view.mm2frac(transformed(content.fromStack, [inside, row, column]), 0, true);
  panes.own.view.drawScene();
  followCrosshair();
}

function applyTools() {
  const level = Number(find("#level").value), width = Number(find("#window").value);
  for (const pane of visiblePanes()) {
    Object.assign(pane.view.volumes[0], {cal_min: level - width / 2, cal_max: level + width / 2});
    pane.view.updateGLVolume();
    moveTo(pane, crosshair(pane));
  }
}

// Elsewhere on a long page, the arrow keys must still scroll it.
function isInView(part) {
  const {top, bottom} = part.getBoundingClientRect();
  return top < innerHeight - 100 && bottom > 100;
}

// A trackpad sends dozens of small steps for one swipe, and NiiVue would move a slice for each.
let scrolled = 0;
find("#stage").addEventListener("wheel", event => {
  if (find("#own").hidden) return;
  scrolled += event.deltaY * (event.deltaMode ? 40 : 1);
  if (Math.abs(scrolled) >= 60) return scrolled = 0;
  event.preventDefault();
  event.stopPropagation();
}, {capture: true, passive: false});
find("#stage").addEventListener("pointerdown", () => find("#stage").focus({preventScroll: true}));
addEventListener("keydown", event => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input:not([type=checkbox], [type=range]), select")) return;
  const key = event.key.toLowerCase(), step = {arrowup: 1, arrowright: 1, arrowdown: -1, arrowleft: -1}[key];
  if (key == "o") find("#outline").click();
  if (key == "k" && shownCase) goToLesion(firstSpot(shownCase));
  if (step && !event.target.matches("[type=range]") && find("#stage").dataset.case && isInView(find("#stage"))) {
    event.preventDefault();
    goToSlice(Number(find("#slice").value) + step);
  }
});
for (const name of ["level", "window", "zoom", "outline"]) find(`#${name}`).oninput = applyTools;
find("#slice").oninput = event => goToSlice(Number(event.target.value));
find("#compare").onchange = () => showScan(shownCase);
