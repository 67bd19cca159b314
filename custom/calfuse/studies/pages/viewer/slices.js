// One slice of a scan on a canvas, with its outlines. Places are in millimetres, toward the right, the front and the top.
const COLOURS = {whole: "#b48cff", reference: "#3cdc82", model: "#46c8ff", outline: "#ffb000"};
// Each plane's directions to the right and down the screen, as radiologists view it, and the letters of those two sides.
const PLANES = {
  axial: {right: [-1, 0, 0], down: [0, -1, 0], sides: "LP"},
  coronal: {right: [-1, 0, 0], down: [0, 0, -1], sides: "LI"},
  sagittal: {right: [0, -1, 0], down: [0, 0, -1], sides: "PI"},
};
const CANDIDATE_MM = 9;

const matrixOf = rows => new DOMMatrix([0, 1, 2, 3].flatMap(column => rows.map(row => row[column])));

function transformed(matrix, [x, y, z]) {
  const point = matrix.transformPoint({x, y, z});
  return [point.x, point.y, point.z];
}

// calfuse wrote it: a compressed NIfTI-1 file with a byte for each voxel.
async function readVolume(base64) {
  const packed = await fetch(`data:;base64,${base64}`);
  const bytes = await new Response(packed.body.pipeThrough(new DecompressionStream("gzip"))).arrayBuffer();
  const rows = [280, 296, 312].map(start => Array.from(new Float32Array(bytes, start, 4)));
  const axes = [0, 1, 2].map(axis => rows.map(row => row[axis])), toPlace = matrixOf([...rows, [0, 0, 0, 1]]);
  return {
    voxels: new Uint8Array(bytes, 352), size: Array.from(new Int16Array(bytes, 42, 3)),
    axes, steps: axes.map(axis => Math.hypot(...axis)), toPlace, toVoxel: toPlace.inverse(),
  };
}

// The scan's own axes that come nearest to a plane's, so that no slice is resampled.
function axesOf(scan, plane) {
  const along = (axis, direction) => direction.reduce((sum, x, k) => sum + x * scan.axes[axis][k], 0) / scan.steps[axis];
  const nearest = (direction, axes) => axes.sort((a, b) => Math.abs(along(b, direction)) - Math.abs(along(a, direction)))[0];
  const {right, down} = PLANES[plane], across = nearest(right, [0, 1, 2]);
  const upright = nearest(down, [0, 1, 2].filter(axis => axis != across));
  return {across, upright, normal: 3 - across - upright, signs: [Math.sign(along(across, right)), Math.sign(along(upright, down))]};
}

function sliceOf({voxels, size}, {across, upright, normal}, index) {
  const strides = [1, size[0], size[0] * size[1]], width = size[across], height = size[upright];
  const isInside = (x, y) => x >= 0 && x < width && y >= 0 && y < height && index >= 0 && index < size[normal];
  return (x, y) => isInside(x, y) ? voxels[x * strides[across] + y * strides[upright] + index * strides[normal]] : 0;
}

// `view` has the cursor, the place at the canvas's centre, the millimetres that it spans, and the window.
function drawSlice(canvas, content, plane, view) {
  const {scan} = content, axes = axesOf(scan, plane), {across, upright, normal, signs} = axes;
  const [cursor, centre] = [view.cursor, view.centre].map(place => transformed(scan.toVoxel, place));
  const index = Math.round(cursor[normal]), width = scan.size[across], height = scan.size[upright];
  Object.assign(canvas, {width: canvas.clientWidth * devicePixelRatio, height: canvas.clientHeight * devicePixelRatio});
  const context = canvas.getContext("2d"), perMm = Math.min(canvas.width, canvas.height) / view.spanMm;
  const toCanvas = new DOMMatrix().translate(canvas.width / 2, canvas.height / 2)
    .scale(signs[0] * perMm * scan.steps[across], signs[1] * perMm * scan.steps[upright])
    .translate(-centre[across], -centre[upright]);

  const grey = sliceOf(scan, axes, index), picture = new ImageData(width, height);
  for (let at = 0; at < width * height; at++) {
    picture.data.fill(255 * ((grey(at % width, Math.floor(at / width)) - view.level) / view.window + 0.5), 4 * at, 4 * at + 3);
    picture.data[4 * at + 3] = 255;
  }
  const unscaled = new OffscreenCanvas(width, height);
  unscaled.getContext("2d").putImageData(picture, 0, 0);
  context.setTransform(toCanvas);
  context.drawImage(unscaled, -0.5, -0.5);
  context.resetTransform();

  const stroke = (path, colour, dashes = []) => {
    const placed = new Path2D();
    placed.addPath(path, toCanvas);
    Object.assign(context, {strokeStyle: colour, lineWidth: 1.5 * devicePixelRatio, lineCap: "square"}).setLineDash(dashes);
    context.stroke(placed);
  };
  const ring = (voxel, mm) => {
    const path = new Path2D();
    path.ellipse(voxel[across], voxel[upright], mm / scan.steps[across], mm / scan.steps[upright], 0, 0, 2 * Math.PI);
    return path;
  };
  for (const [name, colour] of view.outlines ? Object.entries(COLOURS) : []) {
    if (content.masks[name]) stroke(edgeOf(sliceOf(content.masks[name], axes, index), width, height), colour);
  }
  for (const voxel of view.outlines ? content.candidates.map(place => transformed(scan.toVoxel, place)) : []) {
    if (Math.abs(voxel[normal] - index) * scan.steps[normal] < CANDIDATE_MM / 2) stroke(ring(voxel, CANDIDATE_MM), "#ff7a90", [4, 7]);
  }
  if (view.showsCursor) stroke(ring(cursor, 2 / perMm), "#fff");
  Object.assign(context, {fillStyle: "#ccc", font: `${13 * devicePixelRatio}px sans-serif`, textAlign: "center"});
  const lesions = view.outlines && content.masks.outline ? topsOf(sliceOf(content.masks.outline, axes, index), width, height, toCanvas) : [];
  for (const [number, {x, y}] of lesions) {
    context.strokeStyle = "#000";
    context.setLineDash([]);
    for (const paint of ["strokeText", "fillText"]) context[paint](content.names[number], x, y - 8 * devicePixelRatio);
  }
  if (content.placed) {
    context.fillText(PLANES[plane].sides[0], canvas.width - 10 * devicePixelRatio, canvas.height / 2);
    context.fillText(PLANES[plane].sides[1], canvas.width / 2, canvas.height - 5 * devicePixelRatio);
  }

  canvas.placeAt = (x, y) => {
    const point = toCanvas.inverse().transformPoint({x: x * devicePixelRatio, y: y * devicePixelRatio});
    return transformed(scan.toPlace, Object.assign([], cursor, {[across]: point.x, [upright]: point.y}));
  };
  canvas.placeAfter = slices => {
    const next = Math.max(0, Math.min(scan.size[normal] - 1, index + slices));
    return transformed(scan.toPlace, Object.assign([], cursor, {[normal]: next}));
  };
}

// By each lesion's number, its highest point on the canvas.
function topsOf(numberAt, width, height, toCanvas) {
  const tops = new Map();
  for (let y = 0; y < height; y++) {
    for (let x = 0; x < width; x++) {
      const number = numberAt(x, y), point = number && toCanvas.transformPoint({x, y});
      if (number && !(tops.get(number)?.y <= point.y)) tops.set(number, point);
    }
  }
  return tops;
}

// The sides of the voxels at which a mask ends.
function edgeOf(inside, width, height) {
  const path = new Path2D();
  for (let y = 0; y <= height; y++) {
    for (let x = 0; x <= width; x++) {
      if (inside(x, y) != inside(x - 1, y)) path.rect(x - 0.5, y - 0.5, 0, 1);
      if (inside(x, y) != inside(x, y - 1)) path.rect(x - 0.5, y - 0.5, 1, 0);
    }
  }
  return path;
}
