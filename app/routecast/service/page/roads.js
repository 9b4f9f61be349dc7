// A Leaflet layer that renders the model's road network from the vector tiles of /v1/roads.
//
// A tile stores its polylines in CSR form: line `i` has the vertices `first[i]` up to, but not
// including, `first[i + 1]`. `points` holds their interleaved x and y, from 0 to `extent`.

import { sendRequest } from "./api.js";
import { BLUE, ORANGE, RED, SKY_BLUE } from "./colors.js";
import { showError } from "./dom.js";

const TILE_SIZE_PIXELS = 512;
const MAX_CACHED_TILES = 150;
// Relative line widths, indexed by road class.
const ROAD_CLASS_WIDTHS = [2.6, 2.3, 1.9, 1.6, 1.3, 0.9, 0.8, 0.7, 0.5, 0.5];
const DEFAULT_ROAD_WIDTH = 0.5;
const MIN_COLORED_WIDTH_PIXELS = 1.8;
const FIRST_MINOR_ROAD_CLASS = 5;
const MAJOR_ROAD_COLOR = "#b4bcc5";
const MINOR_ROAD_COLOR = "#ccd2d8";
const LABEL_STYLE = {
  font: "11px system-ui, sans-serif",
  textAlign: "center",
  textBaseline: "middle",
  lineWidth: 3,
  strokeStyle: "#f7f8f9",
  fillStyle: "#566270",
};

// Bins are [lower bound, color], in descending order. Null selects the road class's color.
const TRIP_COUNT_BINS = [
  [256, "#440154"],
  [64, "#31688e"],
  [16, "#35a779"],
  [4, "#e0b93c"],
];
const PREFERENCE_SECONDS_BINS = [
  [6, BLUE],
  [2, SKY_BLUE],
  [-2, null],
  [-6, ORANGE],
  [-Infinity, RED],
];

function findBinColor(bins, value) {
  const bin = bins.find(([lowerBound]) => value >= lowerBound);
  return bin?.[1];
}

/** Keyed by the values of `state.paint`. */
export const COLOR_SCHEMES = {
  default: { getColor: () => null },
  liking: {
    getColor: (tile, lineIndex) => findBinColor(PREFERENCE_SECONDS_BINS, tile.liking_s[lineIndex]),
    legend: [
      [BLUE, "Much liked"],
      [SKY_BLUE, "Liked"],
      [ORANGE, "Avoided"],
      [RED, "Much avoided"],
    ],
  },
  trips: {
    getColor: (tile, lineIndex) => findBinColor(TRIP_COUNT_BINS, tile.trips[lineIndex]),
    legend: [
      ...TRIP_COUNT_BINS.map(([tripCount, color]) => [color, `${tripCount} or more trips`]),
      ["#c3cad1", "Thin data"],
    ],
  },
};

// A FIFO cache of promises, so that concurrent requests for a tile share one fetch.
const tileCache = new Map();

async function fetchTile(z, x, y) {
  const key = `${z}/${x}/${y}`;
  if (!tileCache.has(key)) tileCache.set(key, sendRequest("roads", { z, x, y }));
  if (tileCache.size > MAX_CACHED_TILES) {
    const [oldestKey] = tileCache.keys();
    tileCache.delete(oldestKey);
  }
  try {
    return await tileCache.get(key);
  } catch (error) {
    tileCache.delete(key);
    throw error;
  }
}

/** Return a vertex's [x, y] in pixels from the tile's top left corner. */
function getVertex(tile, vertexIndex) {
  const scale = TILE_SIZE_PIXELS / tile.extent;
  return [tile.points[2 * vertexIndex] * scale, tile.points[2 * vertexIndex + 1] * scale];
}

/** Merge the lines into one path per color and road class. Colored paths come last, on top. */
function groupLinesByStyle(tile, colorScheme) {
  const groups = new Map();
  for (let lineIndex = tile.road_class.length - 1; lineIndex >= 0; lineIndex--) {
    const roadClass = tile.road_class[lineIndex];
    const color = colorScheme.getColor(tile, lineIndex);
    const key = `${color}/${roadClass}`;
    if (!groups.has(key)) groups.set(key, { roadClass, color, path: new Path2D() });
    const { path } = groups.get(key);
    const startIndex = tile.first[lineIndex];
    const endIndex = tile.first[lineIndex + 1];
    path.moveTo(...getVertex(tile, startIndex));
    for (let vertexIndex = startIndex + 1; vertexIndex < endIndex; vertexIndex++) {
      path.lineTo(...getVertex(tile, vertexIndex));
    }
  }
  const uncoloredGroups = [...groups.values()].filter((group) => !group.color);
  const coloredGroups = [...groups.values()].filter((group) => group.color);
  return [...uncoloredGroups, ...coloredGroups];
}

function drawRoads(context, tile, colorScheme, zoom) {
  const widthScale = Math.min(Math.max(1.5 ** (zoom - 13.5), 0.45), 5);
  context.lineCap = "round";
  context.lineJoin = "round";
  for (const { roadClass, color, path } of groupLinesByStyle(tile, colorScheme)) {
    const classColor = roadClass < FIRST_MINOR_ROAD_CLASS ? MAJOR_ROAD_COLOR : MINOR_ROAD_COLOR;
    const width = (ROAD_CLASS_WIDTHS[roadClass] ?? DEFAULT_ROAD_WIDTH) * widthScale;
    context.strokeStyle = color ?? classColor;
    context.lineWidth = color ? Math.max(width, MIN_COLORED_WIDTH_PIXELS) : width;
    context.stroke(path);
  }
}

/**
 * Greedy label placement: draw each street name once, on the first line where it fits.
 * Collisions are tested between the labels' bounding circles.
 */
function drawStreetNames(context, tile) {
  Object.assign(context, LABEL_STYLE);
  const labels = new Map();
  for (const [lineIndex, name] of tile.names.entries()) {
    if (!name || labels.has(name)) continue;
    const [startX, startY] = getVertex(tile, tile.first[lineIndex]);
    const [endX, endY] = getVertex(tile, tile.first[lineIndex + 1] - 1);
    const x = (startX + endX) / 2;
    const y = (startY + endY) / 2;
    const radius = context.measureText(name).width / 2;

    const isLineTooShort = Math.hypot(endX - startX, endY - startY) < 1.3 * radius;
    const crossesTileEdge = Math.min(x, y, TILE_SIZE_PIXELS - x, TILE_SIZE_PIXELS - y) < radius;
    const overlapsLabel = [...labels.values()].some(
      (label) => Math.hypot(label.x - x, label.y - y) <= radius + label.radius,
    );
    if (isLineTooShort || crossesTileEdge || overlapsLabel) continue;

    labels.set(name, { x, y, radius });
    context.save();
    context.translate(x, y);
    // Unlike atan2, atan keeps the text upright.
    context.rotate(Math.atan((endY - startY) / (endX - startX)));
    context.strokeText(name, 0, 0);
    context.fillText(name, 0, 0);
    context.restore();
  }
}

export const RoadLayer = L.GridLayer.extend({
  options: {
    tileSize: TILE_SIZE_PIXELS,
    zIndex: 2,
    noWrap: true,
    attribution: "© OpenStreetMap contributors",
  },
  colorScheme: COLOR_SCHEMES.default,

  setColorScheme(colorScheme) {
    if (colorScheme === this.colorScheme) return;
    this.colorScheme = colorScheme;
    this.redraw();
  },

  reloadTiles() {
    tileCache.clear();
    this.redraw();
  },

  createTile({ x, y, z }, onComplete) {
    const canvas = document.createElement("canvas");
    canvas.width = TILE_SIZE_PIXELS * devicePixelRatio;
    canvas.height = TILE_SIZE_PIXELS * devicePixelRatio;
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    const drawTile = (tile) => {
      drawRoads(context, tile, this.colorScheme, z);
      drawStreetNames(context, tile);
    };
    // A 512-pixel tile at zoom z covers the same area as the standard 256-pixel tile at z - 1.
    fetchTile(z - 1, x, y)
      .then(drawTile, showError)
      .then(() => onComplete(null, canvas));
    return canvas;
  },
});
