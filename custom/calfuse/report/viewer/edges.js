// Each outline's edge in the plane that is shown. NiiVue's own edges are in 3D, and so cover all of a thick slice.
function drawEdges(pane) {
  const {view, edges, outlines} = pane, {width, height} = view.canvas;
  Object.assign(edges, {width, height});
  if (!pane.content || !find("#outline").checked || !width || !height) return;
  const picture = new ImageData(width, height);
  view.screenSlices.forEach((tile, place) => {
    for (const outline of tile.axCorSag <= 2 ? outlines : []) markEdge(picture, insideOn(view, tile, place, outline), outline.colour);
  });
  edges.getContext("2d").putImageData(picture, 0, 0);
}

// Which of one plane's pixels lie in the outline. The way from a pixel to its voxel is affine, so three pixels give it.
function insideOn(view, tile, place, {voxels, size}) {
  const [x, top, across, high] = tile.leftTopWidthHeight.map(Math.round), left = Math.min(x, x + across), wide = Math.abs(across);
  const voxelAt = (column, row) => Array.from(view.screenXY2TextureFrac(left + column, top + row, place, false), (share, k) => share * size[k]);
  const [start, right, down] = [voxelAt(0.5, 0.5), voxelAt(100.5, 0.5), voxelAt(0.5, 100.5)];
  const [a, b] = [right, down].map(end => end.map((value, k) => (value - start[k]) / 100));
  const inside = new Uint8Array(wide * high);
  for (let row = 0; row < high; row++) {
    for (let column = 0; column < wide; column++) {
      const i = Math.floor(start[0] + a[0] * column + b[0] * row);
      const j = Math.floor(start[1] + a[1] * column + b[1] * row);
      const k = Math.floor(start[2] + a[2] * column + b[2] * row);
      if (i >= 0 && j >= 0 && i < size[0] && j < size[1]) inside[row * wide + column] = voxels[i + size[0] * (j + size[1] * k)];
    }
  }
  return {inside, left, top, wide, high};
}

// The edge lies just outside, so that it hides none of the lesion.
function markEdge(picture, {inside, left, top, wide, high}, colour) {
  const reach = Math.max(1, Math.round(1.4 * devicePixelRatio));
  for (let row = reach; row < high - reach; row++) {
    for (let at = row * wide + reach; at < (row + 1) * wide - reach; at++) {
      if (!inside[at] && (inside[at - reach] || inside[at + reach] || inside[at - reach * wide] || inside[at + reach * wide])) {
        picture.data.set([...colour, 255], 4 * ((top + row) * picture.width + left + at % wide));
      }
    }
  }
}
