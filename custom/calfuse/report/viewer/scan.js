// The open case in three planes, through NiiVue, or its key slices in a browser with no WebGL.
const COLOURS = {whole: [180, 140, 255], outline: [255, 176, 0], reference: [60, 220, 130]};
// The opacity inside an outline. Its edge is solid.
const FILL = 0.12;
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
      sliceType: niivue.SLICE_TYPE.MULTIPLANAR, multiplanarShowRender: niivue.SHOW_RENDER.NEVER, atlasOutline: 1,
      isRadiologicalConvention: true, sagittalNoseLeft: true, dragAndDropEnabled: false, loadingText: "",
      crosshairColor: [0.4, 0.7, 1, 0.7], crosshairWidth: 1, crosshairGap: 12, clipPlaneHotKey: "", viewModeHotKey: "",
    });
    await pane.view.attachToCanvas(find(`#${name} canvas`));
    pane.view.canvas.removeAttribute("tabindex");
    if (name == "own") pane.view.onLocationChange = followCrosshair;
  }
  const images = [await niivue.NVImage.loadFromBase64({base64: content.scan, name: "scan.nii.gz"})];
  for (const [kind, base64] of Object.entries(content.overlays)) {
    const image = await niivue.NVImage.loadFromBase64({base64, name: `${kind}.nii.gz`}), [R, G, B] = COLOURS[kind];
    image.setColormapLabel({R: [0, R], G: [0, G], B: [0, B], A: [0, 255], I: [0, 1]});
    images.push(image);
  }
  pane.content = null;
  while (pane.view.volumes.length) pane.view.removeVolumeByIndex(pane.view.volumes.length - 1);
  images.forEach(image => pane.view.addVolume(image));
  pane.view.opts.isOrientationTextVisible = content.placed;
  pane.content = content;
}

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
  if (!find("#other").hidden) {
    await fill("other", one.visit.id);
    find("#other span").textContent = `${one.visit.which}: ${report.cases.find(other => other.id == one.visit.id).date}`;
  }
  if (one != shownCase) return;
  const legend = {whole: "whole lesion in violet", reference: "reference in green"};
  const drawn = Object.keys(legend).filter(kind => kind in panes.own.content.overlays).map(kind => legend[kind]);
  find("#outline + span").textContent = ["Outline", ...drawn].join(", ");
  find("#slice").max = panes.own.content.numbers.length - 1;
  find("#own").style.visibility = find("#other").style.visibility = "";
  visiblePanes().forEach(pane => pane.view.resizeListener());
  applyTools();
  goToLesion(one.spots.length ? 1 : 0);
  find("#stage").dataset.case = one.id;
}

function showPictures(one) {
  if (one != shownCase) return;
  find("#tools").hidden = find("#own").hidden = find("#other").hidden = !(find("#pictures").hidden = false);
  const numbers = one.volumes && one.spots.length ? one.spots.map(spot => spot.number) : one.volumes || one.picture != null ? [0] : [];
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
  moveTo(panes.own, panes.own.content.centres[number]);
  followCrosshair();
}

function followCrosshair() {
  const {content} = panes.own;
  if (!content) return;
  const place = crosshair(panes.own);
  find("#slice").value = Math.round(transformed(content.toStack, place)[0]);
  const number = content.numbers[find("#slice").value];
  find("#place").textContent = number == null ? "A gap" : `Slice ${number}`;
  if (visiblePanes().includes(panes.other)) moveTo(panes.other, transformed(shownCase.visit.motion, place));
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
    const [scan, ...overlays] = pane.view.volumes;
    Object.assign(scan, {cal_min: level - width / 2, cal_max: level + width / 2});
    overlays.forEach(overlay => overlay.opacity = find("#outline").checked ? FILL : 0);
    pane.view.opts.atlasOutline = Number(find("#outline").checked);
    pane.view.updateGLVolume();
    moveTo(pane, crosshair(pane));
  }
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
  if (key == "k" && shownCase) goToLesion(shownCase.spots.length ? 1 : 0);
  if (step && event.target == find("#stage")) {
    event.preventDefault();
    goToSlice(Number(find("#slice").value) + step);
  }
});
for (const name of ["level", "window", "zoom", "outline"]) find(`#${name}`).oninput = applyTools;
find("#slice").oninput = event => goToSlice(Number(event.target.value));
find("#compare").onchange = () => showScan(shownCase);
