// A grid of tinted cells on a canvas, with a cursor that follows the pointer or the arrow keys.
//
// A grid is an array of rows of numbers from −1 to 1. A row may be short, and its missing cells stay blank.

import { clamp, movedBy } from "./dom.js";

const LARGEST_CELL = 26;
/** A square map shrinks to this side, so as to fit a screen with its text, but not past cells that can be labelled. */
const SNUG_SIDE = 420;
const SNUG_CELL = 12;
const LONGEST_LABEL = 72;
const GAP = 6;
/** Enough to tell a cell that is 0 from one that is missing. */
const FAINTEST = 0.05;

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

export const largestOf = (rows) => rows.flat().reduce((most, value) => Math.max(most, Math.abs(value)), 0) || 1;

/** Gives a canvas one pixel for each cell. */
export function paint(canvas, grid) {
  const [cool, warm] = ["--cool", "--warm"].map((name) => themed(name).split(" ").map(Number));
  const image = new ImageData(grid.at(-1).length, grid.length);
  grid.forEach((cells, row) => {
    cells.forEach((value, column) => {
      const at = 4 * (row * image.width + column);
      image.data.set(value < 0 ? warm : cool, at);
      image.data[at + 3] = 255 * (FAINTEST + (1 - FAINTEST) * Math.abs(value));
    });
  });
  Object.assign(canvas, { width: image.width, height: image.height }).getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

export class Heatmap {
  #canvas;
  #onChoose;
  #content = null;
  #bitmap = null;
  #layout = null;
  #cursor = { row: 0, column: 0 };

  /** `onChoose` gets a row and a column. */
  constructor(canvas, onChoose) {
    this.#canvas = canvas;
    this.#onChoose = onChoose;
    Object.assign(canvas, { role: "application", tabIndex: 0 });
    canvas.onpointermove = canvas.onpointerdown = (event) => this.#point(event);
    canvas.onkeydown = (event) => this.#press(event);
    canvas.onfocus = () => this.#choose(this.#cursor.row, this.#cursor.column);
    new ResizeObserver(() => requestAnimationFrame(() => this.#arrange())).observe(canvas.parentElement);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.show(this.#content));
  }

  /** Takes { grid, rowLabels, columnLabels, rowHeight }, or null. With no `rowHeight`, cells are square. */
  show(content) {
    this.#content = content;
    this.#canvas.hidden = !content;
    if (!content) return;
    this.#bitmap = paint(document.createElement("canvas"), content.grid);
    this.#place(this.#cursor.row, this.#cursor.column);
    this.#arrange();
  }

  mark(row, column) {
    if (!this.#content) return;
    this.#place(row ?? this.#cursor.row, column);
    this.#draw();
  }

  #place(wantedRow, column) {
    const { grid } = this.#content;
    const row = clamp(wantedRow, 0, grid.length - 1);
    this.#cursor = { row, column: clamp(column, 0, grid[row].length - 1) };
  }

  #choose(row, column) {
    if (!this.#content) return;
    this.mark(row, column);
    this.#onChoose(this.#cursor.row, this.#cursor.column);
  }

  #point({ offsetX, offsetY }) {
    if (!this.#layout) return;
    const { left, width, height } = this.#layout;
    this.#choose(Math.floor(offsetY / height), Math.floor((offsetX - left) / width));
  }

  #press(event) {
    const { row, column } = this.#cursor;
    const rows = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    const target = rows ? column : movedBy(event, column, this.#bitmap?.width ?? 0);
    if (target === undefined) return;
    event.preventDefault();
    this.#choose(row + (rows ?? 0), target);
  }

  /** Fits the cells to the width that there is. Labels are left out where they would overlap. */
  #arrange() {
    const room = this.#canvas.parentElement.clientWidth;
    if (!this.#content || room === 0) return;
    const { rowLabels, columnLabels, rowHeight } = this.#content;
    const pen = this.#canvas.getContext("2d");
    const widest = rowHeight ? LARGEST_CELL : clamp(SNUG_SIDE / columnLabels.length, SNUG_CELL, LARGEST_CELL);
    const guess = Math.min((room - LONGEST_LABEL) / columnLabels.length, widest);
    const font = `${clamp(rowHeight ? 12 : guess - 1, 8, 13)}px ${themed("--serif")}`;
    pen.font = font;
    const roomFor = (labels) => Math.min(Math.max(...labels.map((text) => pen.measureText(text).width)), LONGEST_LABEL);

    const left = (rowHeight ?? guess) >= 8 ? Math.ceil(roomFor(rowLabels)) + GAP : 0;
    const width = Math.min((room - left) / columnLabels.length, widest);
    const height = rowHeight ?? width;
    const upright = columnLabels.every((text) => text.length === 1);
    const below = width < (upright ? 5 : 8) ? 0 : GAP + (upright ? 14 : roomFor(columnLabels));
    const columnFont = upright ? `${Math.min(1.6 * width, 13)}px ui-monospace, Menlo, Consolas, monospace` : font;
    this.#layout = { left, below, width, height, upright, font, columnFont };

    const size = { width: left + width * columnLabels.length, height: height * rowLabels.length + below };
    for (const [side, length] of Object.entries(size)) {
      this.#canvas[side] = Math.round(length * devicePixelRatio);
      this.#canvas.style[side] = `${Math.round(length)}px`;
    }
    this.#draw();
  }

  #draw() {
    if (!this.#layout) return;
    const { left, below, width, height, upright, font, columnFont } = this.#layout;
    const { rowLabels, columnLabels } = this.#content;
    const { row, column } = this.#cursor;
    const [ink, quiet] = [themed("--ink"), themed("--quiet")];
    const bottom = height * rowLabels.length;
    const pen = this.#canvas.getContext("2d");
    pen.reset();
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.imageSmoothingEnabled = false;
    pen.drawImage(this.#bitmap, left, 0, width * columnLabels.length, bottom);
    Object.assign(pen, { strokeStyle: ink, lineWidth: 1.5, textBaseline: "middle", textAlign: "right", font });
    pen.strokeRect(left + column * width, row * height, width, height);

    const write = (text, isChosen, x, y, angle) => {
      pen.save();
      pen.fillStyle = isChosen ? ink : quiet;
      pen.translate(x, y);
      pen.rotate(angle);
      pen.fillText(text, 0, 0, LONGEST_LABEL);
      pen.restore();
    };
    if (left > 0) rowLabels.forEach((text, at) => write(text, at === row, left - GAP, (at + 0.5) * height, 0));
    if (below === 0) return;
    Object.assign(pen, { font: columnFont, textAlign: upright ? "center" : "right" });
    const [y, angle] = upright ? [bottom + 2 * GAP, 0] : [bottom + GAP, -Math.PI / 2];
    columnLabels.forEach((text, at) => write(text, at === column, left + (at + 0.5) * width, y, angle));
  }
}
